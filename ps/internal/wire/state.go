package wire

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
)

// A State is a trainer's own parts, frozen. Data holds the files of Parts, in order.
type State struct {
	Parts []*StatePart
	Data  []byte
}

// StateSize returns how long the Data of parts is, or an error if that is over limit.
func StateSize(parts []*StatePart, limit int64) (total int64, err error) {
	for _, part := range parts {
		for _, file := range part.Files {
			if file.Size < 0 || file.Size > limit-total {
				return 0, fmt.Errorf("a trainer's state is limited to %d bytes", limit)
			}
			total += file.Size
		}
	}
	return total, nil
}

// ReadState reads the named parts, which c holds with prefix before their names.
func ReadState(ctx context.Context, c *checkpoint.Checkpoint, prefix string, names []string) (*State, error) {
	state := &State{}
	var files []*checkpoint.StoredFile
	var total int64
	for _, name := range names {
		src := c.Source(prefix + name)
		if src == nil || len(src.Shares) != 1 || src.Shares[0].Base != nil {
			return nil, incompatible.Errorf("checkpoint %d does not hold part %q as one whole share", c.Info.Number, prefix+name)
		}
		share := src.Shares[0]
		part := &StatePart{Name: name, Kind: share.Kind, Meta: share.Meta}
		for _, file := range share.Files {
			part.Files = append(part.Files, &StatePart_File{Name: []byte(file.Name()), Size: file.Size()})
			total += file.Size()
		}
		state.Parts, files = append(state.Parts, part), append(files, share.Files...)
	}
	state.Data = make([]byte, total)
	rest := state.Data
	for _, file := range files {
		if err := file.Read(ctx, checkpoint.Range{Data: rest[:file.Size()]}); err != nil {
			return nil, err
		}
		rest = rest[file.Size():]
	}
	return state, nil
}

// Replay returns parts that save the state as it was captured, with prefix before their names.
func (s *State) Replay(prefix string) []checkpoint.Part {
	var parts []checkpoint.Part
	rest := s.Data
	for _, part := range s.Parts {
		frozen := &frozenPart{Kind: part.Kind}
		if len(part.Meta) > 0 {
			frozen.Meta = part.Meta
		}
		for _, file := range part.Files {
			data := rest[:file.Size]
			rest = rest[file.Size:]
			write := func(_ context.Context, w io.Writer) error {
				_, err := w.Write(data)
				return err
			}
			frozen.Files = append(frozen.Files, checkpoint.File{Name: string(file.Name), SizeHint: file.Size, Write: write})
		}
		parts = append(parts, checkpoint.Part{Name: prefix + part.Name, State: frozen})
	}
	return parts
}

type frozenPart checkpoint.Snapshot

func (p *frozenPart) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	return new(checkpoint.Snapshot(*p)), nil
}

func (*frozenPart) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, errors.ErrUnsupported
}
