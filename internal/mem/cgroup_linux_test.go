package mem

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

func TestCgroupsLimitGrowth(t *testing.T) {
	for name, files := range map[string]map[string]string{
		"version 2, with the limit on a parent": {
			"proc/self/cgroup":                  "0::/job/step\n",
			"sys/fs/cgroup/job/step/memory.max": "max\n",
			"sys/fs/cgroup/job/memory.max":      "1000\n",
			"sys/fs/cgroup/job/memory.stat":     "anon 500\nfile 400\nshmem 100\n",
		},
		"version 1, in a container that sees only its own group": {
			"proc/self/cgroup":                           "5:cpu:/\n4:memory:/docker/abc\n0::/\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
			"sys/fs/cgroup/memory/memory.stat":           "rss 1\ntotal_cache 400\ntotal_rss 500\ntotal_shmem 100\n",
		},
	} {
		root := fstest.MapFS{}
		for path, text := range files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		require.NoError(t, checkCgroups(root, 400), name)
		require.ErrorContains(t, checkCgroups(root, 401), "limit is 1000 bytes", name)
	}
	require.NoError(t, checkCgroups(fstest.MapFS{}, 1<<40))
}
