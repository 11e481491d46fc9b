package testenv

import (
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

// Snippets returns the code blocks of one language in a Markdown file.
func Snippets(t testing.TB, page, language string) (blocks []string) {
	t.Helper()
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	for _, match := range regexp.MustCompile("(?ms)^```"+language+"\n(.*?)^```").FindAllSubmatch(text, -1) {
		blocks = append(blocks, string(match[1]))
	}
	return blocks
}
