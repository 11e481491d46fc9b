package convert

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/importer"
	"github.com/ckpt/ckpt/ps"
)

func TestImportsSparseDumps(t *testing.T) {
	rules := func(dim int, weight, embedding ps.RuleKind) ps.SparseConfig {
		return ps.SparseConfig{Dim: dim, Weight: ps.Rule{Kind: weight}, Embedding: ps.Rule{Kind: embedding}}
	}
	// Whole rows: slot, unseen days, delta score, dim, show, click, weight, embedding, states.
	for name, c := range map[string]struct {
		short, long string
		opts        importer.TableOptions
		config      ps.SparseConfig
		want        [2][]float32
	}{
		"ctr": {
			short: "26 1 0.5 9 2 -0.25 3", long: "26 1 0.5 9 2 -0.25 3 0.1 -0.2 4",
			config: rules(2, ps.AdaGradRule, ps.AdaGradRule),
			want:   [2][]float32{{26, 1, .5, 0, 9, 2, -.25, 0, 0, 3, 0}, {26, 1, .5, 2, 9, 2, -.25, .1, -.2, 3, 4}},
		},
		"dymf of two widths": {
			short: "1 0.5 9 2 -0.25 3 26 1 4 0.1", long: "1 0.5 9 2 -0.25 3 27 2 5 0.1 0.2",
			config: rules(2, ps.AdaGradRule, ps.AdaGradRule),
			want:   [2][]float32{{26, 1, .5, 1, 9, 2, -.25, .1, 0, 3, 4}, {27, 1, .5, 2, 9, 2, -.25, .1, .2, 3, 5}},
		},
		"adam": {
			short: "26 1 0.5 9 2 -0.25 -1 2 0.9 0.99", long: "26 1 0.5 9 2 -0.25 -1 2 0.9 0.99 0.1 -3 4 0.8 0.98",
			config: rules(1, ps.AdamRule, ps.AdamRule),
			want: [2][]float32{
				{26, 1, .5, 0, 9, 2, -.25, 0, -1, 2, .9, .99, 0, 0, 0, 0},
				{26, 1, .5, 1, 9, 2, -.25, .1, -1, 2, .9, .99, -3, 4, .8, .98},
			},
		},
		"rules given": {
			short: "26 1 0.5 9 2 -0.25", long: "26 1 0.5 9 2 -0.25 0.1 0.2 3 4",
			opts:   importer.TableOptions{Accessor: importer.CTRAccessor, WeightRule: ps.NaiveRule, EmbeddingRule: ps.StdAdaGradRule},
			config: rules(2, ps.NaiveRule, ps.StdAdaGradRule),
			want:   [2][]float32{{26, 1, .5, 0, 9, 2, -.25, 0, 0, 0, 0}, {26, 1, .5, 2, 9, 2, -.25, .1, .2, 3, 4}},
		},
		"no embeddings yet": {
			short: "0 1 2 3 4 5 6", long: "0 1 2 3 4 5 7", opts: importer.TableOptions{Dim: 1},
			config: rules(1, ps.AdaGradRule, ps.AdaGradRule),
			want:   [2][]float32{{0, 1, 2, 0, 3, 4, 5, 0, 6, 0}, {0, 1, 2, 0, 3, 4, 5, 0, 7, 0}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := tree{
				"001/part-000-00000":    "\r\n7 " + c.short + " \r\n\r\n",
				"001/part-000-00001":    "",
				"001/part-001-00002.gz": gzipped("18446744073709551615 " + c.long + "\n"),
			}.write(t)
			r, _ := imported(t, importer.Options{Tables: c.opts}, dir)

			table, err := ps.NewSparseTable(c.config, ps.Place{})
			require.NoError(t, err)
			_, err = r.Load(t.Context(), checkpoint.Newest, checkpoint.Part{Name: "table-001", State: table})
			require.NoError(t, err)
			require.EqualValues(t, 2, table.Stats().Rows)
			for i, key := range []uint64{7, 1<<64 - 1} {
				row := make([]float32, table.Layout().RowWidth)
				require.NoError(t, table.Fetch([]uint64{key}, row))
				require.Equal(t, c.want[i], row)
			}
		})
	}
}

func TestImportSaysWhatItAssumedOfADump(t *testing.T) {
	dir := tree{"dump.txt": strings.Repeat("1 0 0 0 1 0 0.5 3 0.1 0.2 4\n", 2)}.write(t)
	im, err := importer.Read(t.Context(), []string{dir + "/dump.txt"}, importer.Options{})
	require.NoError(t, err)
	require.Equal(t, map[string]string{"table": "sparse table of dim 2, 1 row"}, im.Contents)
	require.Len(t, im.Notes, 2)
	require.Contains(t, im.Notes[0], "1 line repeats a key")
	require.Contains(t, im.Notes[1], "--accessor ctr --dim 2 --weight-rule adagrad --embedding-rule adagrad")
}

func TestImportsDenseDumps(t *testing.T) {
	for _, c := range []struct {
		first, second string
		opts          importer.TableOptions
		optimizer     ps.Optimizer
		want          []float32
	}{
		{"1", "2", importer.TableOptions{}, ps.SGD, []float32{1, 2}},
		{"1.000000", "2.000000", importer.TableOptions{Optimizer: ps.Summary}, ps.Summary, []float32{1, 2}},
		{"1 3 5", "2 4 6", importer.TableOptions{}, ps.Adam, []float32{1, 2, 3, 4, 5, 6}},
		{"1 0 3 5 7", "2 0 4 6 8", importer.TableOptions{}, ps.AdamD2Sum, []float32{1, 2, 3, 4, 5, 6, 7, 8}},
		{"1 0 3 5 7", "2 0 4 6 8", importer.TableOptions{NegatedMoment: true}, ps.AdamD2Sum, []float32{1, 2, 3, 4, 5, 6, -7, -8}},
	} {
		dir := tree{"part-000.gz": gzipped(c.first + "\r\n"), "part-001": c.second + " \n\n"}.write(t)
		r, _ := imported(t, importer.Options{Tables: c.opts}, "dense="+dir+"/part-001", "dense="+dir+"/part-000.gz")

		table, err := ps.NewDenseTable(ps.DenseConfig{Size: 2, Optimizer: c.optimizer}, ps.Place{})
		require.NoError(t, err)
		_, err = r.Load(t.Context(), checkpoint.Newest, checkpoint.Part{Name: "dense", State: table})
		require.NoError(t, err)
		require.Equal(t, c.want, table.State())
	}
}
