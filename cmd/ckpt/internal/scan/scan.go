// Package scan finds in a stored checkpoint what a save finds while it writes one.
package scan

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/finite"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/tensor"
)

// Checkpoint reads every tensor and table.
func Checkpoint(ctx context.Context, c *checkpoint.Checkpoint) (health.Report, error) {
	var reports []health.Report
	for _, part := range c.Parts() {
		src := c.Source(part)
		if src.Shares[0].Kind == tableformat.SparseKind {
			findings, err := scanRows(ctx, src)
			if err != nil {
				return health.Report{}, fmt.Errorf("scan part %q: %w", part, err)
			}
			reports = append(reports, finite.Report(part, 0, findings))
			continue
		}
		for _, share := range src.Shares {
			for _, file := range share.Files {
				scanner := scannerOf(share.Kind, file, isOfPython(c, part))
				if scanner == nil {
					continue
				}
				if err := copyFile(ctx, scanner, file); err != nil {
					return health.Report{}, fmt.Errorf("scan part %q: %w", part, err)
				}
				reports = append(reports, finite.Report(part, share.Rank, scanner.Findings()))
			}
		}
	}
	return health.Join(reports...), nil
}

func copyFile(ctx context.Context, to io.Writer, file *checkpoint.StoredFile) error {
	r := file.Open(ctx, 0, -1)
	defer r.Close()
	_, err := io.Copy(to, r)
	return err
}

// isOfPython reports whether a part holds the tensors of a Python state, which may be anything.
func isOfPython(c *checkpoint.Checkpoint, part string) bool {
	prefix, isTensors := strings.CutSuffix(part, "tensors")
	return isTensors && c.Source(prefix+"values") != nil
}

// scannerOf returns nil for a file that holds no floats, as far as is known.
func scannerOf(kind string, file *checkpoint.StoredFile, isOfPython bool) health.Scanner {
	switch {
	case kind == tableformat.DenseKind:
		return finite.Arrays(finite.Array{Name: file.Name(), DType: "F32", Size: file.Size(), Role: health.Weights})
	case kind == tensor.Kind:
		return finite.Safetensors(file.Size(), func(name string) (string, health.Role) {
			if isOfPython {
				return name, roleInState(name)
			}
			return name, health.Model
		})
	case finite.IsSafetensors(file.Name()):
		return finite.File(file.Name(), file.Size())
	}
	return nil
}

// roleInState takes for weights only what is named so. The run went on with these values, and a
// wrong verdict would let a prune delete all its checkpoints but two.
func roleInState(name string) health.Role {
	key, _, _ := strings.Cut(name, ".")
	if role := finite.GuessRole(key, name); role != health.Unsure {
		return role
	}
	return health.Other
}

// scanRows takes the rows as a load gives them, with all deltas applied.
func scanRows(ctx context.Context, src *checkpoint.Source) ([]health.Finding, error) {
	table, err := ps.OpenStored(src)
	if err != nil {
		return nil, err
	}
	layout := table.Sparse.Layout()
	scanner := finite.Records("rows", finite.RecordLayout{Weights: cmp.Or(layout.WeightState, layout.Dim), Total: layout.RowWidth})
	err = table.Scan(ctx, func(_ uint64, row []float32) error {
		_, err := scanner.Write(mem.Bytes(row))
		return err
	})
	return scanner.Findings(), err
}
