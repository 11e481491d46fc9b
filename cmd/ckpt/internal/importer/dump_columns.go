package importer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

// An Accessor is an order of columns in a sparse dump.
type Accessor string

const (
	// CTRAccessor covers Paddle's CtrCommonAccessor and SparseAccessor: slot,
	// unseen days, delta score, show, click, weight and its state, then, if the row
	// has one, the embedding and its state.
	CTRAccessor Accessor = "ctr"
	// DymfAccessor is CtrDymfAccessor: unseen days, delta score, show, click, weight
	// and its state, slot, dim, then, if the row has an embedding, its state and itself.
	DymfAccessor Accessor = "dymf"
)

// A dumpLayout is one reading of the columns of a sparse dump.
type dumpLayout struct {
	accessor          Accessor
	weight, embedding ps.RuleKind
	dim               int  // the largest seen so far, or 0
	dimIsFixed        bool // no row may be wider
}

// A dumpRow is a line of a dump, cut into its fields.
type dumpRow struct {
	slot, unseenDays, deltaScore, show, click, weight float32
	weightState, embedding, embeddingState            []float32
}

// stateWidth is how many floats a rule keeps for n weights.
func stateWidth(rule ps.RuleKind, n int) int {
	switch rule {
	case ps.AdaGradRule:
		return 1
	case ps.StdAdaGradRule:
		return n
	case ps.AdamRule:
		return 2*n + 2
	}
	return 0
}

// plausibleState reports whether the sums of squares in state are not negative.
func plausibleState(rule ps.RuleKind, state []float32) bool {
	if rule == ps.AdamRule && len(state) > 0 {
		state = state[len(state)/2-1:] // without the first moments
	}
	return !slices.ContainsFunc(state, func(x float32) bool { return x < 0 })
}

// splitRow splits the values of a line, and widens l.dim to fit them.
func (l *dumpLayout) splitRow(values []float32) (row dumpRow, err error) {
	weightState := stateWidth(l.weight, 1)
	fixed := 6 + weightState
	if l.accessor == DymfAccessor {
		fixed++
	}
	// The rest is n weights and a state whose width is linear in n.
	rest, base := len(values)-fixed, stateWidth(l.embedding, 0)
	n := max(0, (rest-base)/(1+stateWidth(l.embedding, 1)-base))
	if rest != 0 && (n == 0 || rest != n+stateWidth(l.embedding, n)) {
		return row, fmt.Errorf("the row has %d values", len(values))
	}

	head, tail, dim := values[:fixed], values[fixed:], n
	if l.accessor == DymfAccessor {
		row.slot, head = head[fixed-2], head[:fixed-2]
		row.embeddingState, row.embedding = tail[:rest-n], tail[rest-n:]
		stated := values[fixed-1]
		dim = int(stated)
		if float32(dim) != stated || dim < 0 || n > 0 && n != dim {
			return row, fmt.Errorf("the row states a dim of %v and has %d embedding values", stated, n)
		}
	} else {
		row.slot, head = head[0], head[1:]
		row.embedding, row.embeddingState = tail[:n], tail[n:]
	}
	row.unseenDays, row.deltaScore, row.show, row.click, row.weight = head[0], head[1], head[2], head[3], head[4]
	row.weightState = head[5:]

	if l.dimIsFixed && dim > l.dim || l.accessor == CTRAccessor && n > 0 && l.dim > 0 && n != l.dim {
		return row, fmt.Errorf("the row has %d embedding values instead of %d", dim, l.dim)
	}
	if !plausibleState(l.weight, row.weightState) || !plausibleState(l.embedding, row.embeddingState) {
		return row, errors.New("the row has a negative sum of squares")
	}
	l.dim = max(l.dim, dim)
	return row, nil
}

func (l *dumpLayout) config() ps.SparseConfig {
	return ps.SparseConfig{Dim: l.dim, Weight: ps.Rule{Kind: l.weight}, Embedding: ps.Rule{Kind: l.embedding}}
}

// convert turns the values of a line into a whole row of a table.
func (l *dumpLayout) convert(dst []float32, offsets ps.Layout, values []float32) error {
	l.dim, l.dimIsFixed = offsets.Dim, true // in case the file has changed since it was surveyed
	row, err := l.splitRow(values)
	if err != nil {
		return err
	}
	clear(dst)
	dst[rowrule.Slot], dst[rowrule.UnseenDays], dst[rowrule.DeltaScore] = row.slot, row.unseenDays, row.deltaScore
	dst[rowrule.Show], dst[rowrule.Click], dst[rowrule.Weight] = row.show, row.click, row.weight
	dst[rowrule.Dim] = float32(len(row.embedding))
	copy(dst[rowrule.Embedding:], row.embedding)
	copy(dst[offsets.WeightState:], row.weightState)
	copy(dst[offsets.EmbeddingState:], row.embeddingState)
	return nil
}

// dumpLayouts are the readings that fit every row so far, the likeliest first.
type dumpLayouts []dumpLayout

// candidateLayouts returns the readings that the options allow. Paddle's default
// rule comes first. A dymf row states its own width, so it is rarely mistaken.
// The other two rules are never assumed, since damaged rows would fit them too.
func candidateLayouts(opts TableOptions) dumpLayouts {
	var layouts dumpLayouts
	for _, rule := range []ps.RuleKind{ps.AdaGradRule, ps.AdamRule, cmp.Or(opts.WeightRule, opts.EmbeddingRule, ps.AdamRule)} {
		for _, accessor := range []Accessor{DymfAccessor, CTRAccessor} {
			layout := dumpLayout{
				accessor:   cmp.Or(opts.Accessor, accessor),
				weight:     cmp.Or(opts.WeightRule, rule),
				embedding:  cmp.Or(opts.EmbeddingRule, rule),
				dim:        opts.Dim,
				dimIsFixed: opts.Dim > 0,
			}
			if !slices.Contains(layouts, layout) {
				layouts = append(layouts, layout)
			}
		}
	}
	return layouts
}

// keepFitting drops the readings that a row contradicts, and fails if none is left.
func (layouts *dumpLayouts) keepFitting(_ uint64, values []float32) error {
	var complaint error
	var about Accessor // the commoner one, if there is a choice
	fitting := (*layouts)[:0]
	for _, l := range *layouts {
		if _, err := l.splitRow(values); err == nil {
			fitting = append(fitting, l)
		} else if complaint == nil || about == DymfAccessor && l.accessor == CTRAccessor {
			about = l.accessor
			complaint = fmt.Errorf("%w, which does not fit a %s table with %s for the weight and %s for the embedding; "+
				"see --accessor, --dim, --weight-rule and --embedding-rule", err, l.accessor, l.weight, l.embedding)
		}
	}
	*layouts = fitting
	if len(fitting) == 0 {
		return complaint
	}
	return nil
}
