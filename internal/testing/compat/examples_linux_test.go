package compat

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

const torchrun = "python -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 "

// examples says how to run each example of any release briefly.
var examples = map[string]struct {
	command string // for sh, where $1 is the example's program or script, and $2 a root
	needs   []string
	resumes bool // it keeps several checkpoints, and prints a digest
}{
	"mlp/main.go":  {command: "$1 -root $2 -steps=30 -every=10", resumes: true},
	"ctr/main.go":  {command: "$1 -root $2 -rows=500 -hidden=8 -servers=2 -cache=host | grep digest"},
	"days/main.go": {command: "$1 -root $2", needs: []string{"LONG"}},

	"pytorch/fashion.py":    {"python $1 --root $2 --data $CKPT_TEST_FASHION --examples=1000 --steps=60 --save-every=20", []string{"FASHION"}, true},
	"pytorch/train.py":      {torchrun + "$1 --root $2 --steps=30 --save-every=10", []string{"LONG"}, true},
	"dcp/train.py":          {torchrun + "$1 $2 --steps=30", []string{"LONG"}, true},
	"lightning/train.py":    {"python $1 $2 --epochs=2", []string{"LONG"}, true},
	"transformers/train.py": {"python $1 $2 --output=out --steps=15", []string{"LONG"}, true},
	"evaluator/main.py": {needs: []string{"LONG"}, command: `
		python $1 train $2 --steps=40 &
		python $1 evaluate $2 --steps=40
		wait $!
		python $1 export $2`},
	"pytorch/criteo.py": {needs: []string{"LONG", "DATA"}, command: `
		trap 'kill -9 $servers' EXIT
		for rank in 0 1; do
			ckpt serve --config ${1%py}yaml --root $2 --rank $rank >&2 &
			servers="$servers $!"
		done
		` + torchrun + "$1 --data $CKPT_TEST_DATA/criteo/criteo_10k.tsv"},
}

var digest = regexp.MustCompile(`"digest": ?"\w+"|sum of the weights \S+`)

// A version is the code that an example runs on.
type version struct {
	top     string // of the repository
	ckpt    string // the folder that holds the command
	modules string // a Go module that holds the examples
}

// Each example runs on today's code. One that resumes first runs to its end on the release's
// own code, and loses its last checkpoint. Today's code must then reach the same bits.
func TestReleasedExamplesRunAndResumeOnTodaysCode(t *testing.T) {
	testenv.EachRelease(t, func(t *testing.T, top string) {
		released := version{top, build(t, top, "./cmd/ckpt"), top}
		today := version{testenv.Checkout(t), filepath.Dir(testenv.Build(t, testenv.Module+"/cmd/ckpt")), copyExamplesAsAUserWould(t, top)}
		sources, err := filepath.Glob(filepath.Join(top, "examples/*/*"))
		require.NoError(t, err)
		for _, source := range sources {
			if filepath.Base(source) != "main.go" && filepath.Ext(source) != ".py" {
				continue
			}
			name := strings.TrimPrefix(source, top+"/examples/")
			t.Run(name, func(t *testing.T) {
				require.Contains(t, examples, name)
				root := t.TempDir()
				if !examples[name].resumes {
					today.runExample(t, name, root)
					return
				}
				want := digest.FindString(released.runExample(t, name, root))
				require.NotEmpty(t, want)
				resumeFrom := dropNewest(t, root)
				require.Equal(t, want, digest.FindString(today.runExample(t, name, root)))
				after := list(t, root)
				require.Equal(t, resumeFrom, after[len(after)-2].UUID, "the run started again")
			})
		}
	})
}

func copyExamplesAsAUserWould(t *testing.T, top string) (module string) {
	module = t.TempDir()
	testenv.WriteModule(t, module)
	require.NoError(t, os.CopyFS(filepath.Join(module, "examples"), os.DirFS(filepath.Join(top, "examples"))))
	run(t, module, "find", ".", "-name", "*.go", "-exec", "sed", "-i", "s,"+testenv.Module+"/examples,trainer/examples,", "{}", "+")
	return module
}

func (v version) runExample(t *testing.T, name, root string) (output string) {
	for _, variable := range examples[name].needs {
		testenv.Need(t, "CKPT_TEST_"+variable)
	}
	program := filepath.Join(v.modules, "examples", name)
	if folder := filepath.Dir(name); strings.HasSuffix(name, ".go") {
		program = filepath.Join(build(t, v.modules, "./examples/"+folder), folder)
	} else {
		testenv.UsePython(t, v.top, filepath.Join(v.ckpt, "ckpt"))
		testenv.LoopbackOnly(t)
	}
	return run(t, t.TempDir(), "sh", "-ec", examples[name].command, "sh", program, root)
}

func list(t *testing.T, root string) []checkpoint.Info {
	infos, err := checkpoint.Store{FS: fs.Local(root)}.List(t.Context())
	require.NoError(t, err)
	require.Greater(t, len(infos), 1)
	return infos
}

// dropNewest leaves the root as a kill during the last save would, and returns the UUID of
// the checkpoint before.
func dropNewest(t *testing.T, root string) (uuid string) {
	infos := list(t, root)
	require.NoError(t, os.RemoveAll(filepath.Join(root, fmt.Sprintf("ckpt-%08d", infos[len(infos)-1].Number))))
	return infos[len(infos)-2].UUID
}
