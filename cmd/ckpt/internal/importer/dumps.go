package importer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/paddle"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
)

// TableOptions says what the columns of Paddle's text dumps mean, which the
// dumps do not. What is left unset is worked out from the rows.
type TableOptions struct {
	Accessor                  Accessor
	Dim                       int
	WeightRule, EmbeddingRule ps.RuleKind
	// Optimizer is that of dense tables.
	Optimizer ps.Optimizer
	// NegatedMoment is for adam_d2sum tables of the Paddle builds that store -m.
	NegatedMoment bool
}

// Validate reports the first option that is out of range.
func (o TableOptions) Validate() error {
	if o.Accessor != "" && o.Accessor != CTRAccessor && o.Accessor != DymfAccessor {
		return fmt.Errorf("the accessor is %q, want %q or %q", o.Accessor, CTRAccessor, DymfAccessor)
	}
	return cmp.Or(
		ps.SparseConfig{Dim: o.Dim, Weight: ps.Rule{Kind: o.WeightRule}, Embedding: ps.Rule{Kind: o.EmbeddingRule}}.Validate(),
		ps.DenseConfig{Size: 1, Optimizer: o.Optimizer}.Validate(),
	)
}

// A dumpFile is one file of a table's text dump.
type dumpFile struct {
	path string
	paddle.DumpName
}

func sniffDump(path string) (sparse, ok bool) {
	_ = withFile(path, func(f *os.File, _ os.FileInfo) error {
		sparse, ok = paddle.SniffDump(f)
		return nil
	})
	return sparse, ok
}

func (im *importer) addDump(at location) error {
	name, ok := paddle.ParseDumpName(filepath.Base(at.path))
	if !ok {
		name.Sparse, _ = sniffDump(at.path)
	}
	path, err := filepath.Abs(at.path)
	if err != nil {
		return err
	}
	// Paddle names a table's folder after its number.
	part := "table"
	if folder := filepath.Base(filepath.Dir(path)); ok && strings.Trim(folder, "0123456789") == "" {
		part += "-" + folder
	}
	part = cmp.Or(at.part, part)

	file := dumpFile{at.path, name}
	if others := im.dumps[part]; len(others) > 0 && !sameTable(others[0], file) {
		return fmt.Errorf("%s and %s are of different tables; give one of them as PART=PATH", others[0].path, at.path)
	}
	im.dumps[part] = append(im.dumps[part], file)
	return nil
}

func sameTable(a, b dumpFile) bool {
	return a.Sparse == b.Sparse && filepath.Dir(a.path) == filepath.Dir(b.path)
}

// readTable loads a dump into a table.
func (im *importer) readTable(ctx context.Context, files []dumpFile) (builtTable, error) {
	slices.SortStableFunc(files, func(a, b dumpFile) int { return cmp.Compare(a.Position, b.Position) })
	if files[0].Sparse {
		return im.readSparse(ctx, files)
	}
	return im.readDense(ctx, files)
}

// scanSparse calls row for every row of every file.
func scanSparse(ctx context.Context, files []dumpFile, row func(key uint64, values []float32) error) error {
	for _, file := range files {
		if err := file.read(ctx, func(r io.Reader) error { return paddle.ScanSparse(r, row) }); err != nil {
			return err
		}
	}
	return nil
}

func (file dumpFile) read(ctx context.Context, scan func(io.Reader) error) error {
	return withFile(file.path, func(f *os.File, info os.FileInfo) error {
		// A plain shard with no rows is empty, but gzip always writes something.
		if info.Size() == 0 && filepath.Ext(file.path) == ".gz" {
			return errors.New("the gzip file is empty, so it was cut short")
		}
		return scan(contextReader{ctx, f})
	})
}

// readSparse reads the dump twice, since the table's width is known only at its end.
func (im *importer) readSparse(ctx context.Context, files []dumpFile) (builtTable, error) {
	layouts := candidateLayouts(im.opts.Tables)
	if err := scanSparse(ctx, files, layouts.keepFitting); err != nil {
		return builtTable{}, err
	}
	layout := layouts[0]
	builder, err := newSparseBuilder(layout.config())
	if err != nil {
		return builtTable{}, fmt.Errorf("%s: %w", files[0].path, err)
	}

	offsets := builder.config.Layout()
	err = scanSparse(ctx, files, func(key uint64, values []float32) error {
		builder.record.SetKey(key)
		if err := layout.convert(builder.record.Row(), offsets, values); err != nil {
			return err
		}
		return builder.add()
	})
	if err != nil {
		return builtTable{}, err
	}

	table, repeats := builder.finish(tableformat.Dates{})
	where := filepath.Dir(files[0].path)
	if repeats > 0 {
		im.notef("%s: %s a key; the last row of each key is kept", where, english.Plural(int(repeats), "line repeats", "lines repeat"))
	}
	if o := im.opts.Tables; o.Accessor == "" || o.WeightRule == "" || o.EmbeddingRule == "" {
		im.notef("%s: a dump does not say what its columns mean; read it as --accessor %s --dim %d --weight-rule %s --embedding-rule %s",
			where, layout.accessor, offsets.Dim, layout.weight, layout.embedding)
	}
	return table, nil
}

// denseColumns gives the columns of a dense dump that each optimizer keeps, in
// the order of its Arrays. The last is always the dump's last.
var denseColumns = map[ps.Optimizer][]int{
	ps.SGD:       {0},
	ps.Sum:       {0},
	ps.Summary:   {0},
	ps.Adam:      {0, 1, 2},
	ps.AdamD2Sum: {0, 2, 3, 4},
}

var optimizerByWidth = map[int]ps.Optimizer{1: ps.SGD, 3: ps.Adam, 5: ps.AdamD2Sum}

func (im *importer) readDense(ctx context.Context, files []dumpFile) (builtTable, error) {
	optimizer := im.opts.Tables.Optimizer
	var arrays [4][]float32
	addLine := func(values []float32) error {
		optimizer = cmp.Or(optimizer, optimizerByWidth[len(values)])
		columns := denseColumns[optimizer]
		if columns == nil {
			return fmt.Errorf("the line has %d values; a dense table has 1, 3 or 5", len(values))
		}
		if want := columns[len(columns)-1] + 1; len(values) != want {
			return fmt.Errorf("the line has %d values; a dense table with %s has %d", len(values), optimizer, want)
		}
		if optimizer == ps.AdamD2Sum && im.opts.Tables.NegatedMoment {
			values[4] = -values[4]
		}
		for i, column := range columns {
			arrays[i] = append(arrays[i], values[column])
		}
		return nil
	}
	var previousLines int
	for i, file := range files {
		before := len(arrays[0])
		if err := file.read(ctx, func(r io.Reader) error { return paddle.ScanDense(r, addLine) }); err != nil {
			return builtTable{}, err
		}
		// Elements are known only by their position, so a short file would shift all later ones.
		lines := len(arrays[0]) - before
		if i > 0 && file.Position > files[i-1].Position && lines > previousLines {
			return builtTable{}, fmt.Errorf("%s has %d lines, and so was cut short: Paddle gives no later server more, and %s has %d",
				files[i-1].path, previousLines, file.path, lines)
		}
		previousLines = lines
	}

	size, where := len(arrays[0]), filepath.Dir(files[0].path)
	table, err := newDenseTable(ps.DenseConfig{Size: size, Optimizer: optimizer}, slices.Concat(arrays[:]...))
	if err != nil {
		return builtTable{}, fmt.Errorf("%s: %w", files[0].path, err)
	}
	switch {
	case optimizer == ps.SGD && im.opts.Tables.Optimizer == "":
		im.notef("%s: read as --optimizer sgd; sum and summary tables look the same", where)
	case optimizer == ps.Adam:
		im.notef("%s: the dump lacks Adam's step count, so training goes on without bias correction", where)
	case optimizer == ps.AdamD2Sum && !im.opts.Tables.NegatedMoment:
		im.notef("%s: read the moment as Paddle 2.3 stores it; builds from 2023 on need --negated-moment", where)
	}
	return table, nil
}

func newDenseTable(config ps.DenseConfig, state []float32) (builtTable, error) {
	if config.Size == 0 {
		return builtTable{}, errors.New("the dense table is empty")
	}
	if err := rowrule.CheckDense("state", state, config.Size*len(config.Arrays())); err != nil {
		return builtTable{}, err
	}
	// With powers of zero, Adam takes its moments as settled and corrects no bias.
	return buildDense(config, tableformat.Scalars{RateScale: 1}, state)
}

// A contextReader lets a long read be cancelled.
type contextReader struct {
	ctx  context.Context
	file *os.File
}

func (r contextReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.file.Read(p)
}
