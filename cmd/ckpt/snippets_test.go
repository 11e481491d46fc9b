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

const modulePath = "github.com/ckpt/ckpt"

// A script is a block whose first line is a comment that holds its file name.
var scriptName = regexp.MustCompile(`^# (\w+\.(?:py|sh))\n`)

// A page's console blocks run in turn in one new folder, and must print what they
// show, where "..." stands for anything. Its programs and scripts are written there
// first, and the next console block must run each.
func TestDocsRun(t *testing.T) {
	eachPage(t, func(t *testing.T, page, text string) {
		reader := readerFolder{t: t, dir: t.TempDir()}
		var mustRun string
		for _, block := range testenv.CodeBlock.FindAllStringSubmatch(text, -1) {
			language, code := block[1], block[2]
			if mustRun != "" {
				require.True(t, language == "console" && strings.Contains(code, mustRun), "a program is not followed by %q", mustRun)
				mustRun = ""
			}
			script := scriptName.FindStringSubmatch(code)
			switch {
			case language == "console":
				reader.replay(code)
			case language == "go" && strings.HasPrefix(code, "package main"):
				reader.writeGoProgram(code)
				mustRun = "go run ."
			case script != nil:
				if language == "python" {
					reader.installPythonClient()
				}
				reader.write(script[1], code)
				mustRun = script[1]
			case language == "python":
				assert.Contains(t, []string{"docs/reference/library.md", "docs/guides/parameter-server.md"}, page, "examples/pytorch runs the Python fragments of those pages only")
			case language == "yaml":
				checkServerStarts(t, code)
			}
		}
		require.Empty(t, mustRun, "the page's last program is never run")
	})
}

// A readerFolder is where someone who follows a page works.
type readerFolder struct {
	t   *testing.T
	dir string
}

func (r readerFolder) write(name, text string) {
	require.NoError(r.t, os.WriteFile(filepath.Join(r.dir, name), []byte(text), 0o666))
}

func (r readerFolder) pathInCheckout(name string) string {
	absolute, err := filepath.Abs(filepath.Join(checkout, name))
	require.NoError(r.t, err)
	return absolute
}

// writeGoProgram makes the folder a module that uses this checkout. It takes over the
// checkout's requirements, so that nothing needs to be downloaded.
func (r readerFolder) writeGoProgram(code string) {
	goMod := strings.Replace(readPage(r.t, "go.mod"), modulePath, "trainer", 1)
	r.write("go.mod", fmt.Sprintf("%s\nrequire %s v0.0.0\nreplace %[2]s => %q\n", goMod, modulePath, r.pathInCheckout(".")))
	r.write("go.sum", readPage(r.t, "go.sum"))
	r.write("main.go", code)
}

func (r readerFolder) installPythonClient() {
	python := testenv.Need(r.t, "CKPT_TEST_PYTHON")
	r.t.Setenv("PATH", filepath.Dir(python)+":"+os.Getenv("PATH"))
	r.t.Setenv("PYTHONPATH", r.pathInCheckout("python/src"))
}

// replay runs the commands of a console block, and compares their output word by word.
func (r readerFolder) replay(block string) {
	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	for _, step := range strings.Split("\n"+block, "\n$ ")[1:] {
		command, shown, _ := strings.Cut(step, "\n")
		cmd := exec.Command("sh", "-c", command)
		cmd.Dir = r.dir
		out, err := cmd.CombinedOutput()
		require.NoError(r.t, err, "%s\n%s", command, out)
		pattern := strings.ReplaceAll(regexp.QuoteMeta(words(shown)), `\.\.\.`, ".*")
		assert.Regexp(r.t, "^"+pattern+"$", words(string(out)), command)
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
func TestGoFragmentsInDocsTypeCheck(t *testing.T) {
	source, err := os.ReadFile("testdata/snippets/context.go")
	require.NoError(t, err)
	eachPage(t, func(t *testing.T, name, _ string) {
		for _, code := range testenv.Snippets(t, filepath.Join(checkout, name), "go") {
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
