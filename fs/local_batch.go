package fs

import (
	"os"
	"syscall"
)

// SyncTogether is for writing many small files. What write does through batch survives a
// power cut only once SyncTogether has returned nil. The root must exist, with no other
// filesystem mounted below it, and batch must not be used afterwards.
//
// Where one sync of the whole filesystem is reliable, that takes the place of a sync for
// each file and folder. It also waits for what other programs have written there.
func (l *LocalFS) SyncTogether(write func(batch *LocalFS) error) error {
	if l.refusal != nil {
		return l.refusal
	}
	// Opening it first makes the sync report a failure of any write from here on.
	root, err := os.OpenFile(l.root, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return l.explainAbsence(err)
	}
	defer root.Close()
	if !canSyncFilesystem(root) {
		return write(l)
	}
	batch := *l
	batch.isBatch, batch.entries = true, new(newEntries) // its skipped syncs cover nothing
	if err := write(&batch); err != nil {
		return err
	}
	if err := l.syncAll(root); err != nil {
		return err
	}
	// Without a journal, ext4 may write its last metadata after it has flushed the disk's cache.
	return l.sync(root)
}
