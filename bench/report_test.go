//go:build linux

package main

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyTheTablesOfThePageAreReplaced(t *testing.T) {
	page, err := os.ReadFile("../docs/reference/performance.md")
	require.NoError(t, err)
	before, after, err := splitPage(string(page))
	require.NoError(t, err)

	h := &heat{title: "One tensor", samples: map[string][]sample{}}
	h.add(ours, sample{save: 1.5, loadMemory: 7})
	rewritten := before + tables([]*heat{h}, 1) + after
	require.Contains(t, rewritten, "| ckpt, in place | 1.500 | | | | | 7 |\n")
	require.NotContains(t, rewritten, "### 1 GiB")
	require.Contains(t, rewritten, "## S3 and HDFS")

	beforeAgain, afterAgain, err := splitPage(rewritten)
	require.NoError(t, err)
	require.Equal(t, before+after, beforeAgain+afterAgain)

	_, _, err = splitPage(before)
	require.Error(t, err)
}
