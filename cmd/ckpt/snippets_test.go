package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/tools/go/packages"

	"github.com/ckpt/ckpt/internal/testenv"
)

// Fragments cannot run alone, so each is type-checked among the names that
// testdata/snippets declares.
func TestGoFragmentsInDocsTypeCheck(t *testing.T) {
	file, err := filepath.Abs("testdata/snippets/context.go")
	require.NoError(t, err)
	source, err := os.ReadFile(file)
	require.NoError(t, err)
	eachPage(t, func(t *testing.T, name, _ string) {
		for _, code := range testenv.Snippets(t, name, "go") {
			switch word, _, _ := strings.Cut(code, " "); word {
			case "package", "import":
			case "func":
				source = fmt.Appendf(source, "\n//line %s:1\n%s", name, code)
			default:
				source = fmt.Appendf(source, "\nfunc _() error {\n//line %s:1\n%s\nreturn nil\n}\n", name, code)
			}
		}
	})
	config := &packages.Config{Mode: packages.LoadAllSyntax, Overlay: map[string][]byte{file: source}}
	loaded, err := packages.Load(config, "./testdata/snippets")
	require.NoError(t, err)
	require.Len(t, loaded, 1)
	require.Len(t, loaded[0].Errors, len(loaded[0].TypeErrors), "errors other than of types")
	for _, problem := range loaded[0].TypeErrors {
		assert.Contains(t, problem.Error(), "declared and not used")
	}
}

func TestShellTrainerInDocsRuns(t *testing.T) {
	dir := t.TempDir()
	script := testenv.Snippets(t, "../../docs/launchers.md", "sh")[0]
	cmd := exec.Command("sh", "-ec", script+"ckpt restore runs/exp1 restored")
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	model, err := os.ReadFile(filepath.Join(dir, "restored/model"))
	require.NoError(t, err)
	require.Equal(t, "weights after 5\n", string(model))
}
