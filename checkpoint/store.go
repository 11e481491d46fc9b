package checkpoint

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/trainstatus"
)

// Newest stands for the newest checkpoint wherever a number is asked for.
const Newest int64 = 0

// A Store reads and tidies the checkpoints under one root. It fences no writer, and
// only Prune, Pin and Unpin write to it.
type Store struct {
	FS fs.FS
	// Logger hears of fallbacks and of trouble that fails no call. It may be nil.
	Logger *slog.Logger
	// Progress, if set, is called often and never concurrently within an operation.
	Progress func(Progress)
}

// Info describes a checkpoint.
type Info struct {
	// Number is its place in the order of commits, and unrelated to Status.Step.
	Number    int64
	UUID      string
	Time      time.Time
	Status    trainstatus.Status
	WorldSize int
	// Bytes is the size of its files as written. StoredBytes is the room that they
	// take in its own folder, after compression and reuse.
	Bytes, StoredBytes int64
	// Path is its folder's path or URL.
	Path string
	// Ancestors are the older checkpoints that it reads from.
	Ancestors []int64
	Pinned    bool
	// Problem, if known, is why it cannot be loaded: an error that matches
	// ErrCorrupt or ErrIncompatible. If its manifest is unreadable, UUID is empty
	// and only Number, Path and Pinned are known.
	Problem error
	// Skipped holds the damage that a load met in newer checkpoints.
	Skipped []error
	// Uploading means that a save is durable in the cache but not yet in the store.
	Uploading bool
}

func (s Store) warn(message string, args ...any) {
	if s.Logger != nil {
		s.Logger.Warn(message, args...)
	}
}

func (s Store) describe(n int64, t slot) Info {
	info := Info{Number: n, Path: strings.TrimSuffix(s.FS.String(), "/") + "/" + checkpointDir(n), Problem: t.unreadable}
	if m := t.manifest; m != nil {
		info.UUID, info.Time, info.Status, info.WorldSize = m.UUID, m.Time, m.Status.Clone(), m.WorldSize
		for _, file := range m.files() {
			info.Bytes += file.content().Size
			info.StoredBytes += file.Size
		}
		for _, a := range m.Ancestors {
			info.Ancestors = append(info.Ancestors, a.Number)
		}
		slices.Sort(info.Ancestors)
	}
	return info
}

// List returns the committed checkpoints, oldest first. It reads only manifests.
func (s Store) List(ctx context.Context) ([]Info, error) {
	for try := 1; ; try++ {
		numbers, err := s.folders(ctx)
		if err != nil {
			return nil, err
		}
		infos := make([]Info, len(numbers))
		err = inParallel(ctx, parallelReads, len(numbers), func(ctx context.Context, i int) error {
			found, err := s.look(ctx, numbers[i])
			if found.isCheckpoint() {
				infos[i] = s.describe(numbers[i], found)
			}
			return err
		})
		if err != nil {
			return nil, err
		}
		infos = slices.DeleteFunc(infos, func(info Info) bool { return info.Number == 0 })
		// A prune may have replaced all that were listed with a newer one.
		if len(infos) > 0 || len(numbers) == 0 || try == attempts {
			marks, err := s.readMarks(ctx)
			for i := range infos {
				marks.apply(&infos[i])
			}
			return infos, err
		}
	}
}

// newest finds the highest checkpoint that is not in skip, or returns 0.
func (s Store) newest(ctx context.Context, skip []int64) (int64, slot, error) {
	var lastListing []int64
	lastPick := int64(-1)
	for {
		numbers, err := s.folders(ctx)
		if err != nil {
			return 0, slot{}, err
		}
		var pick int64
		var picked slot
		missed := false
		for _, n := range slices.Backward(numbers) {
			if slices.Contains(skip, n) {
				continue
			}
			found, err := s.look(ctx, n)
			if err != nil {
				return 0, slot{}, err
			}
			if found.isCheckpoint() {
				pick, picked = n, found
				break
			}
			missed = true
		}
		// What was missed may have been pruned in favour of something newer, so
		// believe the result only once it repeats.
		if pick != 0 && !missed || pick == lastPick && slices.Equal(numbers, lastListing) {
			return pick, picked, nil
		}
		lastListing, lastPick = numbers, pick
	}
}

// find returns the checkpoint with a number, or the newest.
func (s Store) find(ctx context.Context, number int64) (int64, slot, error) {
	if number == Newest {
		n, found, err := s.newest(ctx, nil)
		if err == nil && n == 0 {
			err = s.errNone()
		}
		return n, found, err
	}
	found, err := s.look(ctx, number)
	if err == nil && !found.isCheckpoint() {
		err = fmt.Errorf("%w numbered %d in %s", ErrNoCheckpoint, number, s.FS)
	}
	return number, found, err
}

func (s Store) errNone() error { return fmt.Errorf("%w in %s", ErrNoCheckpoint, s.FS) }
