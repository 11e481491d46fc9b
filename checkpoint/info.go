package checkpoint

import (
	"slices"
	"strings"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/trainstatus"
)

// Info describes a checkpoint.
type Info struct {
	// Number is its place in the order of commits, and unrelated to Status.Step. It is 0 for a save to memory.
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
	// Abandoned means that a rollback has gone back past it. List and Prune report it.
	Abandoned bool
	// SaveTime is how long its files took to write, to the store or the cache, and Stall is
	// how long training waited. Both are the slowest rank's, or 0 if they were not recorded.
	SaveTime, Stall time.Duration
	// Origin is set for a copy.
	Origin Origin
	// Problem, if known, is why it cannot be loaded: an error that matches
	// ErrCorrupt or ErrIncompatible. If its manifest is unreadable, UUID is empty
	// and only Number, Path and Pinned are known.
	Problem error
	// Health is what its save has found in its values.
	Health health.Report
	// Skipped holds the damage and divergence that a load met in newer checkpoints. A Saver's load
	// adds the newer saves that were, or may have been, lost from a cache.
	Skipped []error
	// Uploading means that a save is durable in the cache but not yet in the store.
	Uploading bool
	// Source is where a load has read this rank's share: "memory", "peer" (another host's memory), "cache" or "store".
	Source string
}

// An Origin is the checkpoint that another was copied from, and the path or URL of its root.
type Origin struct {
	Root   string
	Number int64
}

func (s Store) describeSlot(slot ledger.Slot) Info {
	if slot.Manifest == nil {
		return Info{Number: slot.Number, Path: s.pathOf(slot.Number), Problem: slot.Unreadable}
	}
	return s.describe(slot.Manifest.Summarize())
}

func (s Store) describe(c format.Summary) Info {
	return Info{
		Number: c.Number, UUID: c.UUID, Time: c.Time, Status: c.Status.Clone(), WorldSize: c.WorldSize,
		Bytes: c.Bytes, StoredBytes: c.StoredBytes, Path: s.pathOf(c.Number), Ancestors: slices.Clone(c.Ancestors),
		SaveTime: c.Timing.Save, Stall: c.Timing.Stall, Origin: Origin(c.Origin), Health: c.Health,
	}
}

func (s Store) pathOf(n int64) string {
	return strings.TrimSuffix(s.FS.String(), "/") + "/" + format.CheckpointDir(n)
}

func (info *Info) reference() format.Ancestor {
	return format.Ancestor{Number: info.Number, UUID: info.UUID}
}

func (info *Info) hasUnreadableManifest() bool { return info.Problem != nil && info.UUID == "" }

// canResume reports whether a load of the newest would take the checkpoint, if there were no newer one.
func (info *Info) canResume() bool {
	return !info.Abandoned && info.Problem == nil && !info.Health.Is(health.Diverged)
}

// newestOf returns the last of infos that is not abandoned, or the zero Info.
func newestOf(infos []Info) Info {
	for _, info := range slices.Backward(infos) {
		if !info.Abandoned {
			return info
		}
	}
	return Info{}
}

func (info *Info) applyMarks(marks ledger.MarkSet) {
	info.Pinned = marks.IsPinned(info.Number)
	if info.Problem == nil && marks.IsDamaged(info.Number) {
		info.Problem = format.Corruptf("%s failed an earlier check", format.CheckpointDir(info.Number))
	}
}
