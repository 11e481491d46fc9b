package testenv

import (
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

// CodeBlock matches a fenced block of Markdown. Its groups are the language and the code.
var CodeBlock = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```")

// ServerGuide is the page with a Python client of a parameter server.
const ServerGuide = "docs/guides/parameter-server.md"

// StorePages are the names, over all releases, of the page with fragments for Python's Store.
var StorePages = []string{"docs/python.md", "docs/reference/library.md", "docs/reference/store.md"}

// Snippets returns the code blocks of one language in a Markdown file.
func Snippets(t testing.TB, page, language string) (blocks []string) {
	t.Helper()
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	for _, block := range CodeBlock.FindAllStringSubmatch(string(text), -1) {
		if block[1] == language {
			blocks = append(blocks, block[2])
		}
	}
	return blocks
}
