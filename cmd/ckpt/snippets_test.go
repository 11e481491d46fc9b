package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/serve"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/role"
)

const (
	goRun    = "go run ."
	jaxGuide = "docs/guides/jax.md"
)

// A script is a block whose first line is a comment that holds its file name.
var scriptName = regexp.MustCompile(`^# (\w+\.(?:py|sh))\n`)

func TestDocsRun(t *testing.T) {
	testenv.EachManual(t, func(t *testing.T, top string) {
		eachPage(t, top, func(t *testing.T, page, text string) { followPage(t, page, upgradeSteps.Replace(text)) })
	})
}

// upgradeSteps does to a release's programs what the changelog tells their users to do.
var upgradeSteps = strings.NewReplacer(
	`gpu.Options{Settings: map[string]float32{"learning_rate": 0.1}}`,
	`gpu.Options{Settings: map[string]float32{"learning_rate": 0.1, "mf_create_thresholds": 10}}`,
)

// followPage runs a page's console blocks in turn in one new folder. They must print what
// they show, where "..." stands for anything. The page's programs and scripts are written
// there first, and the next console block runs each.
func followPage(t *testing.T, page, text string) {
	reader := readerFolder{t: t, dir: t.TempDir()}
	var mustRun string
	for _, block := range testenv.CodeBlock.FindAllStringSubmatch(text, -1) {
		language, code := block[1], block[2]
		if mustRun == goRun && !strings.Contains(code, goRun) { // the page says so in words
			reader.replay("$ " + goRun + "\n...")
		} else if mustRun != "" {
			require.True(t, language == "console" && strings.Contains(code, mustRun), "a program is not followed by %q", mustRun)
		}
		mustRun = ""
		script := scriptName.FindStringSubmatch(code)
		switch {
		case language == "console":
			reader.replay(code)
		case language == "sh" && strings.HasPrefix(code, "cat >"): // it writes its own trainer
			reader.run("set -e\n" + code)
		case language == "go" && strings.HasPrefix(code, "package main"):
			testenv.WriteModule(t, reader.dir)
			reader.write("main.go", code)
			mustRun = goRun
		case script != nil:
			if language == "python" {
				ckpt, err := exec.LookPath("ckpt")
				require.NoError(t, err)
				if page == jaxGuide {
					t.Setenv("CKPT_TEST_PYTHON", testenv.Need(t, "CKPT_TEST_JAX"))
					t.Setenv("JAX_PLATFORMS", "cpu")
				}
				testenv.UsePython(t, testenv.Checkout(t), ckpt)
			}
			reader.write(script[1], code)
			mustRun = script[1]
		case language == "python":
			assert.Contains(t, append(testenv.StorePages, testenv.ServerGuide), page, "examples/pytorch runs the Python fragments of those pages only")
		case language == "yaml":
			checkServerStarts(t, code)
		}
	}
	require.Empty(t, mustRun, "the page's last program is never run")
}

// A readerFolder is where someone who follows a page works.
type readerFolder struct {
	t   *testing.T
	dir string
}

func (r readerFolder) write(name, text string) {
	require.NoError(r.t, os.WriteFile(filepath.Join(r.dir, name), []byte(text), 0o666))
}

func (r readerFolder) run(command string) (output string) {
	cmd := exec.Command("sh", "-c", command)
	cmd.Dir = r.dir
	out, err := cmd.CombinedOutput()
	require.NoError(r.t, err, "%s\n%s", command, out)
	return string(out)
}

// replay runs the commands of a console block, and compares their output word by word.
func (r readerFolder) replay(block string) {
	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	for _, step := range strings.Split("\n"+block, "\n$ ")[1:] {
		command, shown, _ := strings.Cut(step, "\n")
		pattern := strings.ReplaceAll(regexp.QuoteMeta(words(shown)), `\.\.\.`, ".*")
		assert.Regexp(r.t, "^"+pattern+"$", words(r.run(command)), command)
	}
}

func checkServerStarts(t *testing.T, configText string) {
	file := filepath.Join(t.TempDir(), "serve.yaml")
	require.NoError(t, os.WriteFile(file, []byte(configText+"listen: 127.0.0.1:0\n"), 0o666))
	config, err := serve.ReadConfig(file)
	require.NoError(t, err)
	config.Root = t.TempDir()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	stopWhenReady := func(serve.Ready) error {
		stop()
		return nil
	}
	noLauncher := role.Options{Getenv: func(string) string { return "" }}
	require.NoError(t, serve.Run(ctx, config, noLauncher, slog.New(slog.DiscardHandler), stopWhenReady))
}

// Fragments cannot run alone, so each is type-checked among the names that
// testdata/snippets declares.
func TestDocsGoFragmentsTypeCheck(t *testing.T) { testenv.EachManual(t, typeCheckFragments) }

func typeCheckFragments(t *testing.T, top string) {
	source, err := os.ReadFile(filepath.Join(top, "cmd/ckpt/testdata/snippets/context.go"))
	require.NoError(t, err)
	eachPage(t, top, func(t *testing.T, name, _ string) {
		for _, code := range testenv.Snippets(t, filepath.Join(top, name), "go") {
			switch word, _, _ := strings.Cut(code, " "); word {
			case "package", "import":
			case "func":
				source = fmt.Appendf(source, "\n//line %s:1\n%s", name, code)
			default:
				source = fmt.Appendf(source, "\nfunc _() error {\n//line %s:1\n%s\nreturn nil\n}\n", name, code)
			}
		}
	})
	file := filepath.Join(t.TempDir(), "snippets.go")
	require.NoError(t, os.WriteFile(file, source, 0o666))
	out, _ := exec.Command("go", "build", "-gcflags=-e", file).CombinedOutput() // fails on unused variables
	for line := range strings.Lines(string(out)) {
		assert.Regexp(t, "^# |declared and not used", line)
	}
}
