package ledger

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// A CacheNote says that a writer saves through a cache, so that it may have
// acknowledged saves that the store lacks. It is an empty file, which the writer
// removes when it closes with everything uploaded.
type CacheNote struct {
	Writer string
	// Opened is the writer's first claim, and First the number of its first save.
	Opened, First int64
	// Lost is set by a later writer that could not recover those saves.
	Lost bool
	// Removed holds the UUIDs of the Removals that release 0.2 kept in the note.
	Removed []string
}

func (n CacheNote) path() string {
	name := fmt.Sprintf("%s.%s.%s", format.Number(n.Opened), format.Number(n.First), n.Writer)
	if n.Lost {
		name += ".lost"
	}
	return path.Join(format.CacheNotesDir, name)
}

// removalPath names a file that stands for the lost note, and adds id to its Removed.
func (n CacheNote) removalPath(id string) string {
	n.Lost = true
	return n.path() + "." + id
}

// Notes keeps the CacheNotes of a root.
type Notes struct {
	tree  atomicfs.Tree
	slots Slots
}

// Read returns the notes of the writers that opened before owner, oldest first.
func (ns Notes) Read(ctx context.Context, owner Owner) ([]CacheNote, error) {
	entries, err := ns.tree.FS.List(ctx, format.CacheNotesDir)
	var notes []CacheNote
	for _, entry := range entries {
		opened, rest, hasOpened := format.CutNumber(entry.Name)
		first, rest, hasFirst := format.CutNumber(rest)
		writer, rest, lost := strings.Cut(rest, ".lost")
		if !hasOpened || !hasFirst || opened >= owner.Opened {
			continue
		}
		i := slices.IndexFunc(notes, func(other CacheNote) bool { return other.Writer == writer })
		if i < 0 {
			i = len(notes)
			notes = append(notes, CacheNote{Writer: writer, Opened: opened, First: first})
		}
		notes[i].Lost = notes[i].Lost || lost // a crash in MarkCacheLost leaves both files
		if id, isRemoval := strings.CutPrefix(rest, "."); isRemoval {
			notes[i].Removed = append(notes[i].Removed, id)
		}
	}
	slices.SortFunc(notes, func(a, b CacheNote) int { return cmp.Compare(a.Opened, b.Opened) })
	return notes, err
}

// Add stores a writer's note.
func (ns Notes) Add(ctx context.Context, note CacheNote) error {
	return ns.tree.Touch(ctx, note.path())
}

// MarkLost sets Lost in a stored note.
func (ns Notes) MarkLost(ctx context.Context, note CacheNote) error {
	note.Lost = true
	if err := ns.Add(ctx, note); err != nil {
		return err
	}
	note.Lost = false
	_ = ns.tree.FS.Remove(ctx, note.path()) // the other file overrides it
	return nil
}

// Remove removes a note, lost or not.
func (ns Notes) Remove(ctx context.Context, note CacheNote) error {
	for _, lost := range []bool{false, true} {
		note.Lost = lost
		if err := ns.tree.FS.Remove(ctx, note.path()); err != nil {
			return err
		}
	}
	for _, id := range note.Removed {
		if err := ns.tree.FS.Remove(ctx, note.removalPath(id)); err != nil {
			return err
		}
	}
	return nil
}
