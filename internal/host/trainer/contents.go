package trainer

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/parallel"
	"github.com/ckpt/ckpt/tensor"
)

// A checkpoint that holds no Python state is described to the trainer part by part, and the
// trainer makes one tree of that. Since parts and files may repeat each other's tensors,
// the catalog then puts the place of each before its name.

const parallelHeaders = 16

// listContents reads only headers.
func (c *candidate) listContents(ctx context.Context) error {
	for _, name := range c.stored.Parts() {
		src := c.stored.Source(name)
		part := wire.StoredPart{Name: name, Kind: src.Shares[0].Kind, Prefix: name + "/"}
		var err error
		if part.Kind == tensor.Kind {
			var found []*tensor.Stored
			found, err = tensor.Catalog(ctx, src)
			c.addToCatalog(part.Prefix, found)
			part.Tensors = namesOf(found)
		} else {
			part.Files, err = c.listFiles(ctx, src)
		}
		if err != nil {
			return fmt.Errorf("part %q: %w", name, err)
		}
		c.contents = append(c.contents, part)
	}
	return nil
}

// listFiles leaves it to the trainer whether a file that only looks like safetensors matters.
func (c *candidate) listFiles(ctx context.Context, src *checkpoint.Source) ([]wire.StoredFile, error) {
	var files []wire.StoredFile
	for _, share := range src.Shares {
		for _, file := range share.Files {
			id := len(c.files)
			files = append(files, wire.StoredFile{ID: id, Name: file.Name(), Rank: share.Rank, Prefix: fmt.Sprintf("#%d/", id)})
			c.files = append(c.files, file)
		}
	}
	found := make([][]*tensor.Stored, len(files))
	err := parallel.Each(ctx, parallelHeaders, len(files), func(ctx context.Context, i int) (err error) {
		if !strings.EqualFold(path.Ext(files[i].Name), ".safetensors") {
			return nil
		}
		alone := &checkpoint.Share{Files: []*checkpoint.StoredFile{c.files[files[i].ID]}}
		found[i], err = tensor.Catalog(ctx, &checkpoint.Source{Shares: []*checkpoint.Share{alone}})
		if errors.Is(err, checkpoint.ErrIncompatible) {
			files[i].Problem = err.Error()
			return nil
		}
		return err
	})
	for i := range files {
		c.addToCatalog(files[i].Prefix, found[i])
		files[i].Tensors = namesOf(found[i])
	}
	return files, err
}

func namesOf(tensors []*tensor.Stored) []string {
	names := make([]string, len(tensors))
	for i, t := range tensors {
		names[i] = t.Name
	}
	return names
}

func (c *candidate) readFile(ctx context.Context, id int) (wire.Body, error) {
	if err := c.waitForCatalog(); err != nil {
		return nil, err
	}
	if id < 0 || id >= len(c.files) {
		return nil, wire.Usagef("the checkpoint has no file %d", id)
	}
	if c.files[id].Size() > wire.MaxBodySize {
		return nil, incompatible.Errorf("%q is too large to be read as a value", c.files[id].Name())
	}
	return c.files[id].ReadAll(ctx)
}
