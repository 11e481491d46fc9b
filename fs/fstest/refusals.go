package fstest

import (
	iofs "io/fs"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
)

// TestRefusals checks that a refused read, list or delete is an error, and never
// absence. Taken for absence, it would make a sound checkpoint look damaged.
//
// It puts files into the folder "dir" of fsys. refusing must return the same place
// as seen by a user whom the store denies op there, which is "Open", "List" or
// "Remove". The fewer other calls it denies, the more the test shows.
func TestRefusals(t *testing.T, fsys fs.FS, refusing func(t *testing.T, op string) fs.FS) {
	s := suite{require.New(t), t, t.Context(), fsys}
	s.putFiles("dir/a", "dir/b")
	requireRefusal := func(t *testing.T, err error) {
		t.Helper()
		require.ErrorIs(t, err, iofs.ErrPermission)
		require.NotErrorIs(t, err, fs.ErrNotExist)
		require.False(t, fs.IsTransient(err))
	}
	t.Run("Open", func(t *testing.T) {
		refused := refusing(t, "Open")
		_, err := fs.ReadFile(t.Context(), refused, "dir/a")
		requireRefusal(t, err)
		if _, err := refused.Stat(t.Context(), "dir/a"); err != nil {
			requireRefusal(t, err)
		}
	})
	t.Run("List", func(t *testing.T) {
		refused := refusing(t, "List")
		_, err := refused.List(t.Context(), "dir")
		requireRefusal(t, err)
		if _, err := refused.Stat(t.Context(), "dir"); err != nil {
			requireRefusal(t, err)
		}
	})
	t.Run("Remove", func(t *testing.T) {
		refused := refusing(t, "Remove")
		requireRefusal(t, refused.Remove(t.Context(), "dir/a"))
		requireRefusal(t, refused.Remove(t.Context(), "dir"))
	})
	s.requireContents("dir/a", []byte("dir/a"))
}
