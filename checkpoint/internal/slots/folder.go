// Package slots keeps saves in a host's memory, as files in a tmpfs that outlast their process:
//
//	DIR/ckpt-UID/               private to the user
//	  NAME.IDENTITY/            one root, by the hash of its name and by its identity
//	    OPENED.host/WORD        a random word, which tells this host from the others
//	    OPENED.needs.RANK.SIZE  the room that a share takes
//	    OPENED.slot.RANK.0|1/   the two slots of a share
//
// OPENED is a writer's first claim. No writer touches what a later one has made.
package slots

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// Options say where a Folder is.
type Options struct {
	Dir string
	// Root is the root's path or URL. A copy of a root has its identity too, but is another run.
	Root, Identity string
	// Opened is the writer's first claim.
	Opened int64
	// Wrap, if set, comes between the slots and their disk.
	Wrap func(fs.FS) fs.FS
}

// A Folder is what one host holds for one root, as one rank sees it.
type Folder struct {
	// Host is the same for exactly those ranks that share the folder.
	Host string

	options Options
	path    string
	disk    fs.FS
	// lock tells other jobs that the folder is in use.
	lock *os.File

	mu    sync.Mutex
	pairs map[int]*pair // by rank
}

// A pair is the two slots of one share.
type pair struct {
	isFilling, hasRoom bool
	// reserved is the size that hasRoom is for.
	reserved int64
	// holds has the zero ID for an empty slot.
	holds  [2]ID
	newest ID
}

// Open also frees what killed jobs have left in Dir, once that is older than [Lifetime].
func Open(options Options) (*Folder, error) {
	userDir, err := MakePrivate(options.Dir)
	if err != nil {
		return nil, err
	}
	prefix := fileName(options.Root) + "."
	f := &Folder{options: options, path: filepath.Join(userDir, prefix+options.Identity), pairs: map[int]*pair{}}
	f.disk = disk(f.path)
	if options.Wrap != nil {
		f.disk = options.Wrap(f.disk)
	}
	f.lock, err = lockShared(f.path)
	if err != nil {
		return nil, err
	}
	// Another identity under the same name is a root that has been emptied.
	_ = Sweep(options.Dir, func(left Leftover) bool { // the room is checked later
		return left.Age > Lifetime || strings.HasPrefix(filepath.Base(left.Path), prefix)
	})
	f.Host, err = f.nameHost()
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func (f *Folder) ownName(parts ...any) string {
	name := format.Number(f.options.Opened)
	for _, part := range parts {
		name += fmt.Sprint(".", part)
	}
	return name
}

// nameHost writes no bytes, so that a restart can read a folder that is full.
func (f *Folder) nameHost() (string, error) {
	word := uuid.NewString()
	name, draft := filepath.Join(f.path, f.ownName("host")), filepath.Join(f.path, f.ownName("host", word))
	defer os.RemoveAll(draft)
	if err := os.MkdirAll(filepath.Join(draft, word), 0o700); err != nil {
		return "", f.explainNoRoom(err)
	}
	if err := os.Rename(draft, name); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	first, err := os.ReadDir(name)
	if len(first) == 0 {
		return "", cmp.Or(err, fmt.Errorf("%s is being removed", name))
	}
	return first[0].Name(), nil
}

// Slot returns the slot that List has named.
func (f *Folder) Slot(name string) Slot { return Slot{f.disk, name} }

// A Held is a slot that has a record.
type Held struct {
	Slot string `json:"slot"`
	*Record
}

// List returns what the host holds, of any rank and writer.
func (f *Folder) List(ctx context.Context) (held []Held, _ error) {
	entries, err := f.disk.List(ctx, ".")
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if !entry.IsDir || !strings.Contains(entry.Name, ".slot.") {
			continue
		}
		record, err := f.Slot(entry.Name).readRecord(ctx)
		if err != nil {
			return nil, err
		}
		if record != nil {
			held = append(held, Held{entry.Name, record})
		}
	}
	return held, nil
}

// Fill puts a share in that one of its two slots which does not hold keep, or else in the older.
// It first frees what earlier writers have left, except keep.
func (f *Folder) Fill(ctx context.Context, record *Record, keep ID, write func(Slot) error) (Slot, error) {
	p, index, err := f.beginFill(record, keep)
	if err != nil {
		return Slot{}, err
	}
	slot := f.Slot(f.ownName("slot", record.Rank, index))
	_, err = MakePrivate(f.options.Dir) // it may have been wiped
	if err == nil {
		err = f.RemoveEarlier(ctx, keep)
	}
	if err == nil {
		err = slot.fill(ctx, record, write)
	}
	if errors.Is(err, syscall.ENOSPC) {
		_ = f.Remove(ctx, slot.Name) // others need the tmpfs too, such as the workers of a data loader
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	p.isFilling = false
	if err == nil {
		p.holds[index] = record.ID
	}
	return slot, f.explainNoRoom(err)
}

func (f *Folder) beginFill(record *Record, keep ID) (_ *pair, index int, _ error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	p := f.pairOf(record.Rank)
	if p.isFilling || record.ID.Compare(p.newest) <= 0 {
		return nil, 0, fmt.Errorf("another save of rank %d has come in between", record.Rank)
	}
	switch {
	case keep != ID{} && p.holds[1] == keep:
	case keep != ID{} && p.holds[0] == keep, p.holds[1].Compare(p.holds[0]) < 0:
		index = 1
	}
	p.isFilling, p.newest, p.holds[index] = true, record.ID, ID{}
	return p, index, nil
}

func (f *Folder) pairOf(rank int) *pair {
	if f.pairs[rank] == nil {
		f.pairs[rank] = new(pair)
	}
	return f.pairs[rank]
}

// Holds returns the saves that this process has put in the slots of a rank.
func (f *Folder) Holds(rank int) [2]ID {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.pairOf(rank).holds
}

// RemoveEarlier frees what earlier writers have left, except the slots that hold one of keep.
func (f *Folder) RemoveEarlier(ctx context.Context, keep ...ID) error {
	return f.removeBelow(ctx, f.options.Opened, keep)
}

// RemoveAll frees the slots of this writer and of those before it.
func (f *Folder) RemoveAll(ctx context.Context) error {
	return f.removeBelow(ctx, f.options.Opened+1, nil)
}

// Remove frees one slot.
func (f *Folder) Remove(ctx context.Context, slot string) error { return f.disk.Remove(ctx, slot) }

func (f *Folder) removeBelow(ctx context.Context, limit int64, keep []ID) error {
	entries, err := f.disk.List(ctx, ".")
	if err != nil {
		return err
	}
	for _, entry := range entries {
		opened, _, isOurs := format.CutNumber(entry.Name)
		if !isOurs || opened >= limit {
			continue
		}
		var record *Record
		if entry.IsDir && slices.ContainsFunc(keep, func(id ID) bool { return id.Opened == opened }) {
			record, err = f.Slot(entry.Name).readRecord(ctx)
		}
		if err != nil {
			return err
		}
		if record == nil || !slices.Contains(keep, record.ID) {
			_ = f.Remove(ctx, entry.Name) // its writer may still be adding files; a later call tries again
		}
	}
	return nil
}

// Close leaves the slots as they are.
func (f *Folder) Close() {
	_ = f.lock.Close()
	if lock, err := lockAlone(f.path); err == nil {
		_ = os.Remove(f.path) // unless it holds anything
		_ = lock.Close()
	}
}
