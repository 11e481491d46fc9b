package main

import (
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// checkout is the top of the repository.
const checkout = "../.."

var (
	commandLine  = regexp.MustCompile(`(?m)^[\s$]*ckpt ([a-z][a-z-]*)(.*)$`)
	nextWord     = regexp.MustCompile(`^[a-z]*`)
	flagName     = regexp.MustCompile(`\s--([a-z][a-z-]*)`)
	relativeLink = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`)
	heading      = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInAnchor  = regexp.MustCompile(`[^\pL\pN _-]`)
	layoutRow    = regexp.MustCompile("(?m)^\\| (`.*?`) \\|")
)

func newRoot() *cobra.Command { return (&app{stdout: io.Discard, stderr: io.Discard}).rootCommand() }

// readPage reads a file by its path from the top of the repository.
func readPage(t *testing.T, page string) string {
	text, err := os.ReadFile(filepath.Join(checkout, page))
	require.NoError(t, err)
	return string(text)
}

// eachPage runs check on the README and on every page under docs/, at any depth, of the
// repository in top.
func eachPage(t *testing.T, top string, check func(t *testing.T, page, text string)) {
	files := os.DirFS(top)
	pages := []string{"README.md"}
	err := fs.WalkDir(files, "docs", func(name string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(name, ".md") {
			pages = append(pages, name)
		}
		return err
	})
	require.NoError(t, err)
	for _, page := range pages {
		text, err := fs.ReadFile(files, page)
		require.NoError(t, err)
		t.Run(page, func(t *testing.T) { check(t, page, string(text)) })
	}
}

func withoutCode(text string) string { return testenv.CodeBlock.ReplaceAllString(text, "") }

func checkCommandLines(t *testing.T, text string) {
	for _, line := range commandLine.FindAllStringSubmatch(strings.ReplaceAll(text, "\\\n", ""), -1) {
		cmd, _, err := newRoot().Find(append([]string{line[1]}, nextWord.FindString(strings.TrimSpace(line[2]))))
		if line[1] == "completion" || line[1] == "help" || !assert.NoError(t, err, line[0]) {
			continue
		}
		ours, _, _ := strings.Cut(line[2], " -- ")
		for _, name := range flagName.FindAllStringSubmatch(ours, -1) {
			assert.True(t, name[1] == "help" || cmd.Flag(name[1]) != nil, "no such flag in: %s", line[0])
		}
	}
}

func TestDocsNameRealCommands(t *testing.T) {
	testenv.EachManual(t, func(t *testing.T, top string) {
		eachPage(t, top, func(t *testing.T, _, text string) {
			for _, block := range testenv.CodeBlock.FindAllStringSubmatch(text, -1) {
				checkCommandLines(t, block[2])
			}
		})
	})
	manual := readPage(t, "docs/reference/commands.md")
	for _, cmd := range commandsBelow(newRoot()) {
		assert.NotEmpty(t, cmd.Example, cmd.Name())
		assert.Contains(t, manual, "`"+cmd.CommandPath())
		checkCommandLines(t, cmd.Example)
	}
}

// anchors returns the names that GitHub gives to a page's headings.
func anchors(text string) (names []string) {
	for _, title := range heading.FindAllStringSubmatch(withoutCode(text), -1) {
		words := notInAnchor.ReplaceAllString(strings.ToLower(title[1]), "")
		names = append(names, strings.ReplaceAll(words, " ", "-"))
	}
	return names
}

func TestDocsLinksResolve(t *testing.T) {
	readme := readPage(t, "README.md")
	eachPage(t, checkout, func(t *testing.T, page, text string) {
		assert.True(t, page == "README.md" || strings.Contains(readme, "("+page+")"), "the README does not list this page")
		for _, link := range relativeLink.FindAllStringSubmatch(withoutCode(text), -1) {
			target, anchor := page, link[2]
			if link[1] != "" {
				target = path.Join(path.Dir(page), link[1])
			}
			_, err := os.Stat(filepath.Join(checkout, target))
			if assert.NoError(t, err, link[0]) && anchor != "" {
				assert.Contains(t, anchors(readPage(t, target)), anchor, link[0])
			}
		}
	})
}

func TestDocsLayoutCoversEveryFolder(t *testing.T) {
	_, layout, _ := strings.Cut(readPage(t, "docs/architecture.md"), "\n## Layout\n")
	layout, _, _ = strings.Cut(layout, "\n## ")
	var listed []string
	for _, row := range layoutRow.FindAllStringSubmatch(layout, -1) {
		listed = append(listed, strings.Split(strings.ReplaceAll(row[1], "`", ""), ", ")...)
	}

	files, err := exec.Command("git", "-C", checkout, "ls-files").Output()
	if err != nil || len(files) == 0 {
		t.Skip("only git can tell the project's folders from those that builds and runs leave")
	}
	var missing []string
	for file := range strings.Lines(string(files)) {
		folder := path.Dir(file)
		if folder != "." && !strings.Contains(folder, "testdata") && !slices.Contains(listed, folder) && !slices.Contains(missing, folder) {
			missing = append(missing, folder)
		}
	}
	assert.Empty(t, missing, "add these folders to the layout table")
}
