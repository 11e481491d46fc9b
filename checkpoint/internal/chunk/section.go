package chunk

import (
	"context"
	"errors"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/parallel"
)

// A Section is at most one block of a file, all of it stored by one checkpoint.
type Section struct {
	file           *File
	offset, Length int64
	// Holder is that checkpoint's UUID.
	Holder string
}

// Sections cuts the file up, and leaves out the chunks that the checkpoint except holds.
func (f *File) Sections(ctx context.Context, except string) (sections []Section, _ error) {
	if f.record.IsAbridged() {
		files, err := f.share.unabridgedFiles(ctx, f.home.UUID+"/"+f.record.Path)
		if err != nil {
			return nil, err
		}
		f = files[f.index]
	}
	for chunk := range f.record.Content().Chunks() {
		object, _ := f.record.Locate(f.home.UUID, chunk)
		next := Section{f, chunk * f.record.ChunkSize, f.record.ChunkLength(chunk), object.UUID}
		switch last := len(sections) - 1; {
		case next.Holder == except:
		case last >= 0 && sections[last].canTake(next):
			sections[last].Length += next.Length
		default:
			sections = append(sections, next)
		}
	}
	return sections, nil
}

func (s Section) canTake(next Section) bool {
	return s.Holder == next.Holder && s.offset+s.Length == next.offset && s.Length+next.Length <= format.MaxChunkSize
}

// VerifySections reads the sections until one fails. If that is damaged, holder is its Holder.
func VerifySections(ctx context.Context, sections []Section) (holder string, _ error) {
	err := parallel.Each(ctx, ParallelFiles, len(sections), func(ctx context.Context, i int) error {
		block := mem.GetBlock()
		defer mem.PutBlock(block)
		s := sections[i]
		err := s.file.Read(ctx, Range{s.offset, block[:s.Length]})
		if errors.Is(err, format.ErrCorrupt) {
			return damagedSection{err, s.Holder}
		}
		return err
	})
	damaged, _ := errors.AsType[damagedSection](err)
	return damaged.holder, err
}

type damagedSection struct {
	error
	holder string
}

func (d damagedSection) Unwrap() error { return d.error }
