package checkpoint_test

import (
	"testing"
	"testing/synctest"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
)

func TestSaveAfterAbortEvictsNothingThatTheStoreLacks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket, options := memfs.NewBucket(), checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 1}
		slow, _ := holdAt(bucket, writesData)
		j := launch(t, slow, "first", 2, options)
		j.mustSave(t, 1)
		j[0].Abort()
		j[1].Abort()
		synctest.Wait()
		j[0].mustSave(t, 2) // which rank 1 never makes
		eachRank(2, func(rank int) error { return j[rank].Close() })
		launch(t, bucket, "second", 2, options).mustLoad(t, 1, 0)
	})
}
