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

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// Fragments cannot run alone, so each is type-checked among the names that
// testdata/snippets declares.
func TestGoFragmentsInDocsTypeCheck(t *testing.T) {
	source, err := os.ReadFile("testdata/snippets/context.go")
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
	file := filepath.Join(t.TempDir(), "snippets.go")
	require.NoError(t, os.WriteFile(file, source, 0o666))
	out, _ := exec.Command("go", "build", "-gcflags=-e", file).CombinedOutput() // fails on unused variables
	for line := range strings.Lines(string(out)) {
		assert.Regexp(t, "^# |declared and not used", line)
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
