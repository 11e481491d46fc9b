package supervise

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestScratchIsSweptOnlyOnceItsOwnerHasGone(t *testing.T) {
	parent := t.TempDir()
	create := func() *scratch {
		folder, err := newScratch(parent, "scratch-")
		require.NoError(t, err)
		t.Cleanup(folder.remove)
		return folder
	}
	inUse, abandoned := create(), create()
	require.NoError(t, abandoned.lock.Close())
	create()
	require.DirExists(t, inUse.path)
	require.NoDirExists(t, abandoned.path)
}
