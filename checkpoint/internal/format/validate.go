package format

import (
	"errors"
	"fmt"
	"path"

	"github.com/google/uuid"
)

// Validate refuses a manifest that would be unsafe to follow.
func (m *Manifest) Validate() error {
	switch {
	case m.Version != m.neededVersion():
		return fmt.Errorf("invalid format version %d", m.Version)
	case m.RollbackTo < 0 || m.RollbackTo > 0 && (m.RollbackTo >= m.Number || len(m.Shares) > 0):
		return fmt.Errorf("invalid rollback to %d", m.RollbackTo)
	case uuid.Validate(m.UUID) != nil:
		return errors.New("invalid UUID")
	case m.WorldSize < 1 || m.WorldSize > MaxWorldSize:
		return fmt.Errorf("invalid world size %d", m.WorldSize)
	}
	ancestors := map[string]bool{}
	for _, a := range m.Ancestors {
		if a.Number < 1 || a.Number >= m.Number || a.UUID == m.UUID || uuid.Validate(a.UUID) != nil {
			return fmt.Errorf("invalid ancestor %d", a.Number)
		}
		ancestors[a.UUID] = true
	}
	seen := map[string]bool{}
	for _, share := range m.Shares {
		key := path.Join(share.Part, RankDir(share.Rank))
		if !IsPartName(share.Part) || share.Rank < 0 || share.Rank >= m.WorldSize || seen[key] {
			return fmt.Errorf("invalid or repeated part %q of rank %d", share.Part, share.Rank)
		}
		seen[key] = true
		if err := share.validate(ancestors); err != nil {
			return err
		}
	}
	return nil
}

func (s *Share) validate(ancestors map[string]bool) error {
	if s.Base != "" && !ancestors[s.Base] {
		return fmt.Errorf("the base of part %q is not an ancestor", s.Part)
	}
	names := make([]string, len(s.Files))
	for i, file := range s.Files {
		names[i] = string(file.Name)
		if file.IsAbridged() && s.Detail == nil {
			return fmt.Errorf("file %q has no checksums", file.Name)
		}
	}
	if d := s.Detail; d != nil && (d.IsAbridged() || d.Packed != nil || d.Size > MaxManifestBytes) {
		return fmt.Errorf("the detail file of part %q is invalid", s.Part)
	}
	for _, file := range s.Objects() {
		if err := file.validate(ancestors); err != nil {
			return fmt.Errorf("file %q: %w", file.Name, err)
		}
	}
	return CheckFileNames(names)
}

func (f *File) validate(ancestors map[string]bool) error {
	if !IsBelowRoot(f.Path) || path.Dir(f.Path) == "." {
		return errors.New("its path leaves the checkpoint's parts")
	}
	if f.ChunkSize < minChunkSize || f.ChunkSize > MaxChunkSize {
		return fmt.Errorf("invalid chunk size %d", f.ChunkSize)
	}
	if min(f.Size, f.Content().Size) < 0 || max(f.Size, f.Content().Size) > MaxNumber {
		return errors.New("invalid size")
	}
	for _, source := range f.Sources() {
		if !ancestors[source.UUID] || !IsBelowRoot(source.Path) {
			return errors.New("a source is not a file of an ancestor")
		}
	}
	if f.IsAbridged() {
		return nil
	}
	return f.validateChunks()
}

func (f *File) validateChunks() error {
	for _, d := range []Digest{f.Digest, f.Content()} {
		if int64(len(d.Checksums)) != (d.Size+f.ChunkSize-1)/f.ChunkSize*checksumSize {
			return errors.New("its size and checksums disagree")
		}
	}
	if f.Packed == nil {
		return nil
	}
	if len(f.Packed.Pieces) != len(f.Packed.Checksums)/checksumSize {
		return errors.New("its pieces and checksums disagree")
	}
	for i, p := range f.Packed.Pieces {
		if p.Source < 0 || p.Source > len(f.Packed.Sources) || p.Offset < 0 || p.Offset > MaxNumber ||
			p.Length < 1 || p.Length > f.ChunkLength(int64(i)) {
			return fmt.Errorf("invalid piece %d", i)
		}
	}
	return nil
}
