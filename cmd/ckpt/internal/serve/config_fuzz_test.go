package serve

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// A budget that is written down is refused or applied, and never dropped.
func FuzzConfig(f *testing.F) {
	f.Add("root: r\nkeep: {last: 3, within: 48h}\nsparse:\n  a: {dim: 4, memory: 1.5GiB, disk: rows, admit_after: 2}\n")
	f.Add(`{"root": "r", "dense": {"w": {"size": 3}}, "sparse": {"a": {"memory": "512"}}}`)
	path := filepath.Join(f.TempDir(), "serve.yaml")
	f.Fuzz(func(t *testing.T, text string) {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o666))
		config, err := ReadConfig(path)
		if err != nil {
			require.ErrorContains(t, err, path)
			return
		}
		tables, _ := config.SparseTables()
		for name, table := range tables {
			require.Equal(t, config.Sparse[name].Budget != "", table.Memory > 0)
			require.Equal(t, config.Sparse[name].Folder != "", table.Disk != nil)
		}
	})
}
