package convert

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/ckpt/ckpt/internal/safetensors"
)

// The metadata in which PyTorch's DCP places a file's slices.
const (
	dcpOffsetsKey = "DCP_SHARDING_INFO"
	dcpVersionKey = "DCP_VERSION"
)

// A weightFile is a safetensors file or an index, on disk or in a checkpoint.
type weightFile struct {
	name  string // its path, with slashes
	label string // what messages call it
	rank  int
	size  int64
	// open streams a range. What was read is good only if Close succeeds.
	open func(ctx context.Context, offset, length int64) (io.ReadCloser, error)

	header    *safetensors.Header
	headerErr error
}

func (f *weightFile) read(ctx context.Context, read func(io.Reader) error) error {
	r, err := f.open(ctx, 0, f.size)
	if err != nil {
		return err
	}
	return errors.Join(read(r), r.Close())
}

// readHeader reads only once.
func (f *weightFile) readHeader(ctx context.Context) (*safetensors.Header, error) {
	if f.header != nil {
		return f.header, f.headerErr
	}
	f.header = new(safetensors.Header)
	err := f.read(ctx, func(r io.Reader) (err error) {
		buffered := bufio.NewReader(r)
		if head, _ := buffered.Peek(len(lfsPointer)); string(head) == lfsPointer { // the read below meets any error again
			return fmt.Errorf("%w (%w)", errLFSPointer, safetensors.ErrFormat)
		}
		*f.header, err = safetensors.Read(buffered, f.size)
		return err
	})
	if err != nil {
		f.headerErr = fmt.Errorf("%s: %w", f.label, err)
	}
	return f.header, f.headerErr
}

// pieces returns the file's tensors, placed as its metadata says.
func (f *weightFile) pieces(ctx context.Context) ([]piece, error) {
	header, err := f.readHeader(ctx)
	if err != nil {
		return nil, err
	}
	var places map[string]struct {
		Start []int64 `json:"saved_offsets"`
	}
	text, isSliced := header.Metadata[dcpOffsetsKey]
	if isSliced {
		if err := json.Unmarshal([]byte(text), &places); err != nil {
			return nil, fmt.Errorf("%s: %w: its %s: %w", f.label, safetensors.ErrFormat, dcpOffsetsKey, err)
		}
	}
	pieces := make([]piece, len(header.Entries))
	for i, entry := range header.Entries {
		start := places[entry.Name].Start
		isOutOfRange := func(at int64) bool { return at < 0 || at > 1<<56 }
		if isSliced && (len(start) != len(entry.Shape) || slices.ContainsFunc(start, isOutOfRange)) {
			return nil, fmt.Errorf("%s: %w: its %s does not place the slice of %q", f.label, safetensors.ErrFormat, dcpOffsetsKey, entry.Name)
		}
		pieces[i] = piece{entry, f, start}
	}
	return pieces, nil
}

// metadataByFile is the metadata of the files that go into one, by their names.
type metadataByFile map[string]map[string]string

// merge loses nothing: a key on which files disagree becomes FILE/KEY for each of them.
// DCP's keys are left out, since they describe slices that have been joined.
func (m metadataByFile) merge() map[string]string {
	seen, isDisputed := map[string]string{}, map[string]bool{}
	for _, metadata := range m {
		for key, value := range metadata {
			if other, isKnown := seen[key]; isKnown && other != value {
				isDisputed[key] = true
			}
			seen[key] = value
		}
	}
	merged := map[string]string{}
	for file, metadata := range m {
		for key, value := range metadata {
			switch {
			case key == dcpOffsetsKey || key == dcpVersionKey:
			case isDisputed[key]:
				merged[file+"/"+key] = value
			default:
				merged[key] = value
			}
		}
	}
	return merged
}
