package weights

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/internal/safetensors"
)

// The metadata in which PyTorch's DCP places a file's slices.
const (
	DcpOffsetsKey = "DCP_SHARDING_INFO"
	DcpVersionKey = "DCP_VERSION"
)

// LfsPointer starts a file that Git LFS has not fetched.
const LfsPointer = "version https://git-lfs"

// ErrLFSPointer is the error for such a file.
var ErrLFSPointer = errors.New("a Git LFS pointer, not the file itself; fetch it with git lfs pull")

// A File is a safetensors file or an index, on disk or in a checkpoint.
type File struct {
	Name  string // its path, with slashes
	Label string // what messages call it
	Rank  int
	Size  int64
	// Open streams a range. What was read is good only if Close succeeds.
	Open func(ctx context.Context, offset, length int64) (io.ReadCloser, error)

	Header    *safetensors.Header
	headerErr error
}

func (f *File) read(ctx context.Context, read func(io.Reader) error) error {
	r, err := f.Open(ctx, 0, f.Size)
	if err != nil {
		return err
	}
	return errors.Join(read(r), r.Close())
}

// ReadHeader reads only once.
func (f *File) ReadHeader(ctx context.Context) (*safetensors.Header, error) {
	if f.Header != nil {
		return f.Header, f.headerErr
	}
	f.Header = new(safetensors.Header)
	err := f.read(ctx, func(r io.Reader) (err error) {
		buffered := bufio.NewReader(r)
		if head, _ := buffered.Peek(len(LfsPointer)); string(head) == LfsPointer { // the read below meets any error again
			return fmt.Errorf("%w (%w)", ErrLFSPointer, safetensors.ErrFormat)
		}
		*f.Header, err = safetensors.Read(buffered, f.Size)
		return err
	})
	if err != nil {
		f.headerErr = fmt.Errorf("%s: %w", f.Label, err)
	}
	return f.Header, f.headerErr
}

// pieces returns the file's tensors, placed as its metadata says.
func (f *File) pieces(ctx context.Context) ([]Piece, error) {
	header, err := f.ReadHeader(ctx)
	if err != nil {
		return nil, err
	}
	var places map[string]struct {
		Start []int64 `json:"saved_offsets"`
	}
	text, isSliced := header.Metadata[DcpOffsetsKey]
	if isSliced {
		if err := json.Unmarshal([]byte(text), &places); err != nil {
			return nil, fmt.Errorf("%s: %w: its %s: %w", f.Label, safetensors.ErrFormat, DcpOffsetsKey, err)
		}
	}
	pieces := make([]Piece, len(header.Entries))
	for i, entry := range header.Entries {
		start := places[entry.Name].Start
		isOutOfRange := func(at int64) bool { return at < 0 || at > 1<<56 }
		if isSliced && (len(start) != len(entry.Shape) || slices.ContainsFunc(start, isOutOfRange)) {
			return nil, fmt.Errorf("%s: %w: its %s does not place the slice of %q", f.Label, safetensors.ErrFormat, DcpOffsetsKey, entry.Name)
		}
		pieces[i] = Piece{entry, f, start}
	}
	return pieces, nil
}

// IsSafetensorsName goes by the extension.
func IsSafetensorsName(name string) bool { return strings.EqualFold(path.Ext(name), ".safetensors") }

// WiderFirst orders dtypes so that every element in a file is aligned.
func WiderFirst(a, b string) int { return cmp.Compare(safetensors.Bits(b), safetensors.Bits(a)) }
