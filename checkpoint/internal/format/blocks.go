package format

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/internal/shards"
)

// A Block is the box of a larger array that one rank saved.
type Block struct {
	shards.Block
	// Checksum covers its bytes. It is empty if there is only one rank.
	Checksum []byte `json:"checksum,omitempty"`
}

// A BlockSummary stands in for a long list of blocks, on a receipt's way to rank 0.
type BlockSummary struct {
	shards.Summary
	// Checksums has an entry for each of the Boxes, which covers all blocks that have it.
	Checksums [][]byte `json:"checksums"`
}

func summarize(blocks []Block) (*BlockSummary, []shards.Entry) {
	plain := make([]shards.Block, len(blocks))
	for i, b := range blocks {
		plain[i] = b.Block
	}
	summary, entries := shards.Summarize(plain)
	checksums := make([][]byte, len(summary.Boxes))
	for _, e := range entries {
		checksums[e.BoxIndex] = append(checksums[e.BoxIndex], blocks[e.Source].Checksum...)
	}
	for i, joined := range checksums {
		sum := ChecksumOf(joined)
		checksums[i] = sum[:]
	}
	return &BlockSummary{summary, checksums}, entries
}

// NeedBlocks is Merge's error when it cannot judge by the summaries of these ranks.
type NeedBlocks []int

func (ranks NeedBlocks) Error() string {
	return fmt.Sprintf("ranks %v have not listed their shards", []int(ranks))
}

// checkBlocks refuses an array that its blocks do not cover, or in which they
// overlap other than as exact replicas.
func (m *Manifest) checkBlocks() error {
	checks := map[string]*blockCheck{}
	needed := map[int]bool{}
	for _, share := range m.Shares {
		if share.Blocks == nil && share.Summary == nil {
			continue
		}
		if checks[share.Part] == nil {
			checks[share.Part] = &blockCheck{layouts: map[string][]shards.Entry{}, needed: needed}
		}
		checks[share.Part].add(share)
	}
	for _, part := range slices.Sorted(maps.Keys(checks)) {
		if err := checks[part].run(); err != nil {
			return Unfit(fmt.Errorf("the shards in part %q do not make a whole: %w", part, err))
		}
	}
	if len(needed) > 0 {
		return NeedBlocks(slices.Sorted(maps.Keys(needed)))
	}
	return nil
}

// A blockCheck is checkBlocks for one part. It proves nothing while any list is needed.
type blockCheck struct {
	holders []shards.Holder
	// These go with the holders. A list is nil where there is only a summary.
	checksums [][][]byte
	lists     []*blockList

	layouts map[string][]shards.Entry
	needed  map[int]bool // by rank
}

type blockList struct {
	blocks  []Block
	entries []shards.Entry
}

func (c *blockCheck) add(share Share) {
	summary, list := share.Summary, (*blockList)(nil)
	if share.Blocks != nil {
		list = &blockList{blocks: share.Blocks}
		summary, list.entries = summarize(share.Blocks)
		c.layouts[summary.Layout] = list.entries
	}
	c.holders = append(c.holders, shards.Holder{Rank: share.Rank, Summary: summary.Summary})
	c.checksums, c.lists = append(c.checksums, summary.Checksums), append(c.lists, list)
}

func (c *blockCheck) run() error {
	unlisted := map[string]bool{}
	for i, h := range c.holders {
		if len(c.checksums[i]) != len(h.Boxes) {
			return fmt.Errorf("rank %d's summary is incomplete", h.Rank)
		}
		if c.layouts[h.Layout] == nil && !unlisted[h.Layout] {
			unlisted[h.Layout], c.needed[h.Rank] = true, true
		}
	}
	if len(unlisted) > 0 {
		return nil
	}
	arrays, err := shards.Join(c.holders, c.layouts)
	if err != nil {
		return err
	}
	doubts := map[*shards.Cut][]replicaPair{}
	for _, array := range arrays {
		pairs, isChecked := doubts[array.Cut]
		if !isChecked {
			var differing *replicaPair
			pairs, differing = c.compareSummaries(array.Cut)
			if differing != nil {
				return c.nameDifference(*differing)
			}
			doubts[array.Cut] = pairs
			err = checkTiling(array)
		}
		for i := 0; i < len(pairs) && err == nil; i++ {
			err = c.compareLists(array.Name, pairs[i])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func checkTiling(array shards.Array) error {
	var tiling shards.Tiling
	for _, replicas := range array.Cut.Pieces {
		tiling.Add(replicas[0].Box)
	}
	whole := shards.Whole(array.Whole)
	if tiling.Elements < whole.Volume() {
		return fmt.Errorf("those of %q cover at most %d of the %d elements of %v", array.Name, tiling.Elements, whole.Volume(), array.Whole)
	}
	if !tiling.Fills(whole) {
		return fmt.Errorf("those of %q overlap, and are not exact replicas", array.Name)
	}
	return nil
}

type replicaPair [2]shards.Piece

// compareSummaries compares the replicas whose holders have the same layout, and so whose
// checksums cover the same arrays. It returns the pairs that only their lists can decide.
func (c *blockCheck) compareSummaries(cut *shards.Cut) (undecided []replicaPair, differing *replicaPair) {
	for _, replicas := range cut.Pieces {
		firstOfLayout := map[string]shards.Piece{}
		for i, p := range replicas {
			layout := c.holders[p.Holder].Layout
			first, isKnown := firstOfLayout[layout]
			switch {
			case !isKnown || first.BoxIndex != p.BoxIndex:
				firstOfLayout[layout] = p
				if i > 0 {
					undecided = append(undecided, replicaPair{replicas[0], p})
				}
			case first.Holder == p.Holder: // it has listed one box twice
				undecided = append(undecided, replicaPair{first, p})
			case !bytes.Equal(c.checksums[first.Holder][p.BoxIndex], c.checksums[p.Holder][p.BoxIndex]):
				return nil, &replicaPair{first, p}
			}
		}
	}
	return undecided, nil
}

// nameDifference finds the array in which two summaries differ.
func (c *blockCheck) nameDifference(pair replicaPair) error {
	if !c.haveLists(pair) {
		return nil
	}
	for _, e := range c.lists[pair[0].Holder].entries {
		if e.BoxIndex != pair[0].BoxIndex {
			continue
		}
		if err := c.compareLists(e.Name, pair); err != nil {
			return err
		}
	}
	return errors.New("replicas have different values")
}

// haveLists asks for those that it lacks.
func (c *blockCheck) haveLists(pair replicaPair) bool {
	for _, p := range pair {
		if c.lists[p.Holder] == nil {
			c.needed[c.holders[p.Holder].Rank] = true
		}
	}
	return c.lists[pair[0].Holder] != nil && c.lists[pair[1].Holder] != nil
}

func (c *blockCheck) compareLists(name string, pair replicaPair) error {
	if !c.haveLists(pair) {
		return nil
	}
	checksums := append(c.lists[pair[0].Holder].checksumsOf(name, pair[0].Box), c.lists[pair[1].Holder].checksumsOf(name, pair[1].Box)...)
	if len(slices.CompactFunc(checksums, bytes.Equal)) != 1 {
		return fmt.Errorf("ranks %d and %d have different values in %q at offset %v", c.holders[pair[0].Holder].Rank, c.holders[pair[1].Holder].Rank, name, pair[0].Offset)
	}
	return nil
}

func (l *blockList) checksumsOf(name string, box shards.Box) (checksums [][]byte) {
	for i := shards.Search(l.entries, name); i < len(l.entries) && l.entries[i].Name == name; i++ {
		if block := l.blocks[l.entries[i].Source]; block.Equal(box) {
			checksums = append(checksums, block.Checksum)
		}
	}
	return checksums
}
