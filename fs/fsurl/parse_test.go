package fsurl

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// A root is a URL of a known scheme or a literal path, and never a URL taken for a path.
func FuzzParse(f *testing.F) {
	for _, root := range []string{"runs/exp1", "s3://bucket/a%20b?region=x", " HDFS://user@host:1/a", "file:///a", "out/gs://b"} {
		f.Add(root)
	}
	f.Fuzz(func(t *testing.T, root string) {
		u, err := parse(root)
		if err != nil {
			return
		}
		require.Contains(t, schemes(), u.Scheme)
		if u.Scheme == "file" && u.Path == root {
			require.NotRegexp(t, `(?i)^\s*[a-z][a-z0-9]*://`, root)
		}
	})
}
