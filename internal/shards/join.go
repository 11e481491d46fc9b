package shards

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
)

// A Holder is a rank and what it holds.
type Holder struct {
	Rank int
	Summary
}

// An Array is all that the ranks hold under one name.
type Array struct {
	Name, Type string
	Whole      []int64
	// Cut is shared by all arrays that are cut alike.
	Cut *Cut
}

// A Piece is a box of an array, and who holds it.
type Piece struct {
	Box
	// Holder is an index into the holders that were joined, and BoxIndex into its Boxes.
	Holder, BoxIndex int
}

// A Cut is the pieces of an array, other than empty ones.
type Cut struct {
	// Pieces has an entry for each distinct box: the replicas of it, in the holders' order.
	Pieces [][]Piece

	// Pieces are sorted by their start on axis, and reach[i] is the furthest end up to i.
	axis  int
	reach []int64
}

// Join returns the arrays of the holders. layouts has the entries of each Layout among them.
func Join(holders []Holder, layouts map[string][]Entry) ([]Array, error) {
	j := joiner{holders: holders, byName: map[string]int{}}
	for _, group := range groupByLayout(holders) {
		if err := j.addGroup(group, layouts[holders[group[0]].Layout]); err != nil {
			return nil, err
		}
	}
	cuts := map[string]*Cut{}
	for i, array := range j.arrays {
		var key []byte
		for _, source := range j.sources[i] {
			key = appendNumber(appendNumber(key, source.group[0]), source.boxIndex)
		}
		if cuts[string(key)] == nil {
			pieces, err := j.listPieces(array, j.sources[i])
			if err != nil {
				return nil, err
			}
			cuts[string(key)] = newCut(pieces, len(array.Whole))
		}
		j.arrays[i].Cut = cuts[string(key)]
	}
	return j.arrays, nil
}

// groupByLayout returns indexes of holders.
func groupByLayout(holders []Holder) (groups [][]int) {
	groupOf := map[string]int{}
	for i, h := range holders {
		if _, isKnown := groupOf[h.Layout]; !isKnown {
			groupOf[h.Layout] = len(groups)
			groups = append(groups, nil)
		}
		groups[groupOf[h.Layout]] = append(groups[groupOf[h.Layout]], i)
	}
	return groups
}

type joiner struct {
	holders []Holder
	arrays  []Array
	sources [][]source // of each array
	byName  map[string]int
}

// A source is the same one of the Boxes of each holder in a group.
type source struct {
	group    []int
	boxIndex int
}

func (j *joiner) addGroup(group []int, entries []Entry) error {
	for _, e := range entries {
		i, isKnown := j.byName[e.Name]
		if !isKnown {
			i = len(j.arrays)
			j.byName[e.Name] = i
			j.arrays, j.sources = append(j.arrays, Array{Name: e.Name, Type: e.Type, Whole: e.Whole}), append(j.sources, nil)
		}
		if array := j.arrays[i]; array.Type != e.Type || !slices.Equal(array.Whole, e.Whole) {
			return fmt.Errorf("ranks disagree on the type or shape of %q: rank %d takes it for %s %v, and rank %d for %s %v", e.Name,
				j.holders[j.sources[i][0].group[0]].Rank, array.Type, array.Whole, j.holders[group[0]].Rank, e.Type, e.Whole)
		}
		j.sources[i] = append(j.sources[i], source{group, e.BoxIndex})
	}
	return nil
}

func (j *joiner) listPieces(array Array, sources []source) (pieces []Piece, _ error) {
	for _, source := range sources {
		for _, i := range source.group {
			h := j.holders[i]
			if source.boxIndex >= len(h.Boxes) || !h.Boxes[source.boxIndex].IsInside(array.Whole) {
				return nil, fmt.Errorf("rank %d's shard of %q lies outside %v", h.Rank, array.Name, array.Whole)
			}
			if box := h.Boxes[source.boxIndex]; box.Volume() > 0 {
				pieces = append(pieces, Piece{box, i, source.boxIndex})
			}
		}
	}
	return pieces, nil
}

func newCut(pieces []Piece, axes int) *Cut {
	c := new(Cut)
	slices.SortFunc(pieces, func(a, b Piece) int { return cmp.Or(a.Compare(b.Box), cmp.Compare(a.Holder, b.Holder)) })
	for len(pieces) > 0 {
		count := 1
		for count < len(pieces) && pieces[count].Equal(pieces[0].Box) {
			count++
		}
		c.Pieces, pieces = append(c.Pieces, pieces[:count]), pieces[count:]
	}
	if axes > 0 {
		c.indexFinestAxis(axes)
	}
	return c
}

func (c *Cut) indexFinestAxis(axes int) {
	most := 0
	for axis := range axes {
		starts := map[int64]bool{}
		for _, replicas := range c.Pieces {
			starts[replicas[0].Offset[axis]] = true
		}
		if len(starts) > most {
			c.axis, most = axis, len(starts)
		}
	}
	slices.SortStableFunc(c.Pieces, func(a, b []Piece) int { return cmp.Compare(a[0].Offset[c.axis], b[0].Offset[c.axis]) })
	var reach int64
	for _, replicas := range c.Pieces {
		reach = max(reach, replicas[0].end(c.axis))
		c.reach = append(c.reach, reach)
	}
}

// Overlapping returns one replica of each piece that has an element in want.
func (c *Cut) Overlapping(want Box) (pieces []Piece) {
	candidates := c.Pieces
	if c.reach != nil {
		candidates = candidates[sort.Search(len(c.reach), func(i int) bool { return c.reach[i] > want.Offset[c.axis] }):]
	}
	for _, replicas := range candidates {
		if c.reach != nil && replicas[0].Offset[c.axis] >= want.end(c.axis) {
			break
		}
		if replicas[0].overlaps(want) {
			pieces = append(pieces, replicas[0])
		}
	}
	return pieces
}
