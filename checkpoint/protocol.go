package checkpoint

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/fs"
)

// This file holds the primitives of docs/protocol.md: claim, publish and seal.

const attempts = 3

var errTaken = errors.New("another writer was first")

func (s Store) hasRename() bool {
	_, ok := s.FS.(fs.DirFS)
	return ok
}

// numbersIn returns the sorted numbers that names in dir carry after prefix.
func (s Store) numbersIn(ctx context.Context, dir, prefix string) ([]int64, error) {
	entries, err := s.FS.List(ctx, dir)
	if err != nil {
		return nil, fmt.Errorf("list checkpoints in %s: %w", s.FS, err)
	}
	var numbers []int64
	for _, entry := range entries {
		text, hasPrefix := strings.CutPrefix(entry.Name, prefix)
		if n, ok := parseNumber(text); ok && hasPrefix && entry.IsDir {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers, nil
}

func (s Store) folders(ctx context.Context) ([]int64, error) {
	return s.numbersIn(ctx, ".", checkpointPrefix)
}

// A survey is the numbers in use, each list in ascending order.
type survey struct{ claims, folders []int64 }

func last(numbers []int64) int64 {
	if len(numbers) == 0 {
		return 0
	}
	return numbers[len(numbers)-1]
}

func (v survey) highest() int64 { return max(last(v.claims), last(v.folders)) }

// survey lists claims first: a claim goes only after its folder has appeared, so
// no number slips between the two lists.
func (s Store) survey(ctx context.Context) (v survey, err error) {
	if v.claims, err = s.numbersIn(ctx, claimsDir, ""); err == nil {
		v.folders, err = s.folders(ctx)
	}
	return v, err
}

func (s Store) readSmall(ctx context.Context, name string) ([]byte, error) {
	r, err := s.FS.Open(ctx, name, 0, maxManifestBytes+1)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(r)
}

func (s Store) readRecord(ctx context.Context, dir string, v any) error {
	data, err := s.readSmall(ctx, path.Join(dir, recordFile))
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, v); err != nil {
		return fmt.Errorf("read %s: %w", dir, err)
	}
	return nil
}

// createPrivate makes a file under a name that only this writer uses, so whatever
// is in the way was left by an earlier try.
func (s Store) createPrivate(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	for try := 1; ; try++ {
		err := s.FS.Create(ctx, name, sizeHint, write)
		if !errors.Is(err, fs.ErrExist) || try == attempts {
			return err
		}
		if err := s.FS.Remove(ctx, name); err != nil {
			return err
		}
	}
}

// A publication makes dir/file appear with all its data, for one of any number of
// rivals. Where there is rename, the rest of stage appears with it.
type publication struct {
	stage, dir, file string
	data             []byte
	// check, if set, runs just before each try.
	check func(context.Context) error
}

// publish returns errTaken if a rival won, and ErrUnknownOutcome if it cannot tell.
// After any other error the publication has not happened and never will.
func (s Store) publish(ctx context.Context, p publication) error {
	name := path.Join(p.dir, p.file)
	try := func(ctx context.Context) error { return fs.WriteFile(ctx, s.FS, name, p.data) }
	confirm := func(context.Context) error { return nil }
	if dirFS, ok := s.FS.(fs.DirFS); ok {
		if err := s.createPrivate(ctx, path.Join(p.stage, p.file), int64(len(p.data)), writeBytes(p.data)); err != nil {
			return err
		}
		try = func(ctx context.Context) error { return dirFS.Rename(ctx, p.stage, p.dir) }
		// It may have been the sync after the rename that failed.
		confirm = func(ctx context.Context) error { return dirFS.Mkdir(ctx, path.Dir(p.dir)) }
	}
	if err := context.Cause(ctx); err != nil {
		return err
	}
	ctx, cancel := linger(ctx)
	defer cancel()

	var failure error
	for range attempts {
		if p.check != nil {
			if err := p.check(ctx); err != nil && failure == nil {
				return err
			} else if err != nil {
				return fmt.Errorf("%w: %w", ErrUnknownOutcome, err)
			}
		}
		if failure = try(ctx); failure == nil {
			return nil
		}
		// Even "exists" may come from our own first request, retried on the way.
		found, err := s.readSmall(ctx, name)
		if err == nil && !bytes.Equal(found, p.data) {
			return errTaken
		} else if err == nil && confirm(ctx) == nil {
			return nil
		}
	}
	return fmt.Errorf("%w: %w", ErrUnknownOutcome, failure)
}

// publishRecord publishes a folder that holds one small file.
func (s Store) publishRecord(ctx context.Context, p publication) error {
	err := s.publish(ctx, p)
	if errors.Is(err, errTaken) && s.hasRename() {
		_ = s.FS.Remove(ctx, p.stage) // or a later prune sweeps it
	}
	return err
}

func writeBytes(data []byte) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}
}

// A claimRecord says who owns a number.
type claimRecord struct {
	Writer string `json:"writer"`
	Opened int64  `json:"opened"` // the first number that this writer claimed
	Launch string `json:"launch,omitempty"`
}

// claim makes n private to a writer, or returns ErrFenced. It may be repeated.
func (s Store) claim(ctx context.Context, n int64, owner claimRecord) error {
	data, err := json.Marshal(owner)
	if err != nil {
		return err
	}
	err = s.publishRecord(ctx, publication{stage: scratchDir(n), dir: claimDir(n), file: recordFile, data: data})
	if errors.Is(err, errTaken) {
		return ErrFenced
	}
	v, listErr := s.survey(ctx)
	switch {
	case listErr == nil && (last(v.claims) > n || last(v.folders) > n):
		return ErrFenced
	case err != nil:
		// Nothing was committed, so this must not match ErrUnknownOutcome.
		return fmt.Errorf("claim checkpoint %d: %w", n, causeOfUnknown(err))
	case listErr != nil || last(v.folders) < n:
		return listErr
	}
	// A checkpoint that was copied in has no claim to protect it.
	found, err := s.look(ctx, n)
	if found.sealed || found.isCheckpoint() {
		return ErrFenced
	}
	return err
}

// causeOfUnknown strips ErrUnknownOutcome from an error that publish returned.
func causeOfUnknown(err error) error {
	if pair, ok := err.(interface{ Unwrap() []error }); ok && errors.Is(err, ErrUnknownOutcome) {
		return pair.Unwrap()[1]
	}
	return err
}

// claimNext claims a number above all others, and makes sure that no earlier
// writer can commit any more.
func (s Store) claimNext(ctx context.Context, owner claimRecord) (int64, error) {
	for {
		free, err := s.firstFree(ctx)
		if err != nil {
			return 0, err
		}
		owner.Opened = free
		if err := s.claim(ctx, owner.Opened, owner); errors.Is(err, ErrFenced) {
			continue
		} else if err != nil {
			return 0, err
		}
		return owner.Opened, s.takeOver(ctx, owner.Opened)
	}
}

// firstFree also steps past another program's file that has a checkpoint's name.
func (s Store) firstFree(ctx context.Context) (int64, error) {
	v, err := s.survey(ctx)
	if err != nil {
		return 0, err
	}
	highest := v.highest()
	_, files, err := fs.ListNames(ctx, s.FS, ".")
	for _, name := range files {
		if n, ok := parseNumber(strings.TrimPrefix(name, checkpointPrefix)); ok && name == checkpointDir(n) {
			highest = max(highest, n)
		}
	}
	return highest + 1, err
}

// takeOver seals every claim below n.
func (s Store) takeOver(ctx context.Context, n int64) error {
	if err := s.probeExclusiveCreate(ctx, n); err != nil {
		return err
	}
	claims, err := s.numbersIn(ctx, claimsDir, "")
	if err != nil {
		return err
	}
	for _, lower := range claims {
		if lower >= n {
			break
		}
		if _, err := s.settle(ctx, lower); err != nil {
			return err
		}
		if err := s.FS.Remove(ctx, claimDir(lower)); err != nil {
			return err
		}
	}
	return nil
}

// probeExclusiveCreate refuses an object store on which two writers could both win.
func (s Store) probeExclusiveCreate(ctx context.Context, n int64) error {
	if s.hasRename() {
		return nil
	}
	for range attempts { // a rival's prune may sweep the probe between the two creates
		name := scratchDir(n)
		if err := fs.Touch(ctx, s.FS, name); err != nil {
			return err
		}
		second := fs.WriteFile(ctx, s.FS, name, nil)
		if second != nil && !errors.Is(second, fs.ErrExist) {
			return second
		}
		if err := s.FS.Remove(ctx, name); err != nil || second != nil {
			return err
		}
	}
	return fmt.Errorf("%s ignores conditional creates (If-None-Match), so commits to it would not be safe", s.FS)
}

// checkStillHighest returns ErrFenced once a number above n has been claimed.
func (s Store) checkStillHighest(ctx context.Context, n int64) error {
	// A claim goes only after a higher one has come, but a listing that races
	// with both may show neither. Not seeing our own is as bad as seeing theirs.
	claims, err := s.numbersIn(ctx, claimsDir, "")
	if err == nil && last(claims) != n {
		return ErrFenced
	}
	return err
}

// dataDir is where the files of checkpoint m are written before it is committed.
func (s Store) dataDir(m *manifest) string {
	if s.hasRename() {
		return stageDir(m.Number, m.UUID)
	}
	return checkpointDir(m.Number)
}

// commit publishes m, whose files are all in its dataDir.
func (s Store) commit(ctx context.Context, m *manifest) error {
	data, err := m.encode()
	if err != nil {
		return err
	}
	check := func(ctx context.Context) error { return s.checkStillHighest(ctx, m.Number) }
	err = s.publish(ctx, publication{s.dataDir(m), checkpointDir(m.Number), manifestFile, data, check})
	if errors.Is(err, errTaken) {
		return ErrFenced
	}
	if err != nil || s.hasRename() {
		return err
	}
	// A request that stalled long enough lands after its number was sealed, swept
	// and forgotten. That leaves a manifest without data, which is no commit.
	ctx, cancel := linger(ctx)
	defer cancel()
	if check(ctx) == nil {
		return nil
	}
	if err = s.checkPresent(ctx, m); errors.Is(err, ErrCorrupt) {
		return fmt.Errorf("%w: %w", ErrUnknownOutcome, ErrFenced)
	} else if err != nil {
		return fmt.Errorf("%w: %w", ErrUnknownOutcome, err)
	}
	return nil
}

// A slot is what the store holds under one number. The zero slot is nothing.
type slot struct {
	manifest   *manifest
	sealed     bool
	unreadable error // ErrCorrupt or ErrIncompatible
}

func (t slot) isCheckpoint() bool { return t.manifest != nil || t.unreadable != nil }

// look reads slot n. Its error is only ever trouble in reading.
func (s Store) look(ctx context.Context, n int64) (slot, error) {
	name := path.Join(checkpointDir(n), manifestFile)
	// A folder without a manifest is damage, unless it came or went in between.
	for range 2 {
		data, err := s.readSmall(ctx, name)
		switch {
		case err == nil && string(data) == tombstone:
			return slot{sealed: true}, nil
		case err == nil:
			m, err := decodeManifest(n, data)
			return slot{manifest: m, unreadable: err}, nil
		case errors.Is(err, syscall.EBADMSG):
			return slot{unreadable: corruptf("%s: %v", name, err)}, nil
		case !errors.Is(err, fs.ErrNotExist):
			return slot{}, err
		case !s.hasRename():
			return slot{}, nil
		}
		if exists, err := fs.Exists(ctx, s.FS, checkpointDir(n)); !exists {
			return slot{}, err
		}
	}
	return slot{unreadable: corruptf("%s is missing", name)}, nil
}

// settle seals n unless it is committed, and returns what it then is for good.
func (s Store) settle(ctx context.Context, n int64) (slot, error) {
	var failure error
	for range attempts {
		found, err := s.look(ctx, n)
		if err != nil || found.sealed || found.isCheckpoint() {
			return found, err
		}
		failure = s.publishRecord(ctx, publication{stage: scratchDir(n), dir: checkpointDir(n), file: manifestFile, data: []byte(tombstone)})
		if failure == nil {
			return slot{sealed: true}, nil
		}
	}
	return slot{}, fmt.Errorf("seal checkpoint %d: %w", n, causeOfUnknown(failure))
}

// discard removes a folder. Where there is rename it vanishes in one step, so that
// half of it is never taken for damage or published.
func (s Store) discard(ctx context.Context, dir string) error {
	if dirFS, ok := s.FS.(fs.DirFS); ok {
		trash := trashPrefix + uuid.NewString()
		if err := dirFS.Rename(ctx, dir, trash); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		dir = trash
	}
	return s.FS.Remove(ctx, dir)
}

// removeData empties an object store's folder n of everything but its manifest.
func (s Store) removeData(ctx context.Context, n int64) error {
	entries, err := s.FS.List(ctx, checkpointDir(n))
	for _, entry := range entries {
		if err == nil && entry.Name != manifestFile {
			err = s.FS.Remove(ctx, path.Join(checkpointDir(n), entry.Name))
		}
	}
	return err
}
