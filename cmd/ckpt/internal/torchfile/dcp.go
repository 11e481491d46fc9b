package torchfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"slices"
	"sync/atomic"

	"github.com/klauspost/compress/zstd"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
	"github.com/ckpt/ckpt/internal/parallel"
	"github.com/ckpt/ckpt/internal/shards"
)

// MetadataName fits the file that describes a DCP folder. Ranks that saved without
// collectives have one each.
var MetadataName = regexp.MustCompile(`^(__\d+)?\.metadata$`)

// pieceSlack is the expansionSlack of one piece, of which a folder may have millions.
const pieceSlack = 64 << 10

// ReadDCP checks a whole folder of torch.distributed.checkpoint, and joins the pieces of its
// tensors. open is given the names of files within the folder.
func (r *Reader) ReadDCP(ctx context.Context, metadataNames []string, open func(name string) (infile.File, error)) (*Contents, error) {
	index := &dcpIndex{byName: map[string]*dcpItem{}}
	for _, name := range metadataNames {
		file, err := open(name)
		if err != nil {
			return nil, err
		}
		if err := file.Read(func(data io.ReaderAt) error { return index.read(data, file.Size) }); err != nil {
			return nil, err
		}
	}
	pieces, err := index.locate(open)
	if err != nil {
		return nil, err
	}
	var objects, text atomic.Int64 // the values of all pieces share the limits of one file
	err = parallel.Each(ctx, parallelReads, len(pieces), func(ctx context.Context, i int) error {
		if err := r.readPiece(ctx, pieces[i]); err != nil {
			return fmt.Errorf("%s: %.200s: %w", pieces[i].file.Name, pieces[i].item.name, err)
		}
		if c := pieces[i].contents; c != nil && (objects.Add(c.objects) > maxObjects || text.Add(c.text) > fileLimits.Text) {
			return fmt.Errorf("its plain values pass the limit of %d objects or %d MiB", maxObjects, fileLimits.Text>>20)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return index.assemble()
}

// locate finds the bytes of each piece, and returns all pieces.
func (x *dcpIndex) locate(open func(string) (infile.File, error)) (pieces []*dcpPiece, err error) {
	files, used := map[string]infile.File{}, map[string]int64{}
	for _, item := range x.items {
		for _, p := range item.pieces {
			if !filepath.IsLocal(p.fileName) {
				return nil, fmt.Errorf("the file %.100q is outside the checkpoint's folder", p.fileName)
			}
			if files[p.fileName].Use == nil {
				if files[p.fileName], err = open(p.fileName); err != nil {
					return nil, fmt.Errorf("the checkpoint is incomplete: %w", err)
				}
			}
			file := files[p.fileName]
			if p.offset < 0 || p.length < 0 || p.length > file.Size-max(p.offset, used[p.fileName]) {
				return nil, fmt.Errorf("%s: %w, within %.200s", file.Name, infile.ErrTruncated, item.name)
			}
			used[p.fileName] += p.length
			p.file, pieces = file.Section(p.offset, p.length), append(pieces, p)
		}
	}
	return pieces, nil
}

// readPiece reads what is itself a small file of torch.save.
func (r *Reader) readPiece(ctx context.Context, p *dcpPiece) (err error) {
	file, item := p.file, p.item
	for _, transform := range slices.Backward(p.transforms) {
		if transform != "stream.zstd/1" {
			return fmt.Errorf("it was written through the unknown extension %.100q", transform)
		}
		if file, err = r.spill.add(file, item.tensor.Size+expansionSlack, openZstd); err != nil {
			return err
		}
	}
	return r.parse(ctx, file, func(s *saved) {
		if !item.isTensor {
			p.contents = s.convert(item.path, pieceSlack)
			return
		}
		p.view = s.viewOf(s.root)
		switch {
		case p.view == nil:
			p.contents = s.convert(item.path, pieceSlack)
		case p.view.dtype != item.dtype || !slices.Equal(p.view.Shape, p.box.Shape):
			s.Failf("its piece is %s %v, and the metadata says %s %v", p.view.dtype.name, p.view.Shape, item.dtype.name, p.box.Shape)
		case p.view.Volume() > (maxSharing*file.Size+pieceSlack)/item.dtype.size():
			s.Failf("its piece is expanded to more than the limit of %d times its size", maxSharing)
		}
	})
}

func openZstd(in io.Reader) (io.ReadCloser, error) {
	decoder, err := zstd.NewReader(in, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(128<<20))
	if err != nil {
		return nil, err
	}
	return decoder.IOReadCloser(), nil
}

func (x *dcpIndex) assemble() (*Contents, error) {
	all, tree := &Contents{}, newNest(len(x.items))
	for _, item := range x.items {
		contents, err := item.join()
		if err == nil && (contents.Value != nil || len(contents.Unknown) == 0) {
			err = tree.put(item.path, contents.Value)
		}
		if err != nil {
			return nil, fmt.Errorf("%.200s: %w", item.name, err)
		}
		all.Tensors, all.Unknown = all.Tensors+contents.Tensors, append(all.Unknown, contents.Unknown...)
	}
	state := tree.finish()
	all.Value, all.IsWeights = state, hasOnlyTensors(state)
	return all, nil
}

func (item *dcpItem) join() (*Contents, error) {
	if len(item.pieces) == 0 && (!item.isTensor || item.tensor.Size > 0) {
		return nil, errors.New("the metadata does not say where it is stored")
	}
	mosaic := &infile.Mosaic{Shape: item.shape, ElementSize: item.dtype.size()}
	first := &view{}
	for i, p := range item.pieces {
		switch {
		case p.view == nil && (!item.isTensor || len(p.contents.Unknown) > 0 || slices.Equal(p.box.Shape, item.shape)):
			return p.contents, nil
		case p.view == nil:
			return nil, errors.New("a piece of it is not a dense tensor")
		case i == 0:
			first = p.view
		case p.view.isConjugated != first.isConjugated || p.view.isNegated != first.isNegated:
			return nil, errors.New("only some of its pieces are conjugated or negated views")
		}
		p.view.Box = p.box
		mosaic.Views = append(mosaic.Views, p.view.View)
	}
	tensor := item.tensor
	tensor.Write = first.writerOf(mosaic)
	return &Contents{Value: &tensor, Tensors: 1}, mosaic.Check()
}

// A dcpItem is a tensor or a value, under its flattened name.
type dcpItem struct {
	name   string
	path   []any // of string and int64
	pieces []*dcpPiece

	isTensor bool
	dtype    dtype
	shape    []int64
	tensor   pystate.Tensor // without data
}

// A dcpPiece is what one rank wrote of an item.
type dcpPiece struct {
	item           *dcpItem
	box            shards.Box
	fileName       string
	offset, length int64
	transforms     []string

	file infile.File
	// Once it is read, it has a view if it is a dense tensor, and else contents.
	view     *view
	contents *Contents
}
