package shards

import (
	"encoding/binary"
	"encoding/hex"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"
)

// A Block is the box of an array that one rank holds.
type Block struct {
	Name  string  `json:"name"`
	Type  string  `json:"type"`
	Whole []int64 `json:"whole"`
	Box
}

// AreMany reports whether lists of so many blocks from every rank would be too long to
// keep in one place. It is about 8 MB of manifest.
func AreMany(blocks, ranks int) bool { return ranks > 1 && blocks*ranks > 20_000 }

// A Summary stands for one rank's blocks.
type Summary struct {
	// Layout is a hash of each block's array, and of which of the Boxes it is.
	Layout string `json:"layout"`
	// Boxes has one entry for all blocks that have the same box and the same whole shape.
	Boxes []Box `json:"boxes"`
}

// Equal reports whether two summaries stand for the same blocks.
func (s Summary) Equal(other Summary) bool {
	return s.Layout == other.Layout && slices.EqualFunc(s.Boxes, other.Boxes, Box.Equal)
}

// An Entry is a block as all ranks of one layout have it.
type Entry struct {
	Name, Type string
	Whole      []int64
	// BoxIndex is its place in the Boxes of each rank's Summary.
	BoxIndex int
	// Source is its index among the blocks that were summarized.
	Source int
}

// Summarize returns the summary of blocks, whose order does not matter, and their
// entries, sorted by name.
func Summarize(blocks []Block) (Summary, []Entry) {
	entries := make([]Entry, len(blocks))
	for i, b := range blocks {
		entries[i] = Entry{Name: b.Name, Type: b.Type, Whole: b.Whole, Source: i}
	}
	slices.SortFunc(entries, func(a, b Entry) int {
		if order := strings.Compare(a.Name, b.Name); order != 0 {
			return order
		}
		return blocks[a.Source].Compare(blocks[b.Source].Box)
	})

	var summary Summary
	var key, layout []byte
	boxIndexes := map[string]int{}
	for i, e := range entries {
		b := blocks[e.Source]
		key = appendList(appendList(appendList(key[:0], b.Whole), b.Offset), b.Shape)
		index, isKnown := boxIndexes[string(key)]
		if !isKnown {
			index = len(summary.Boxes)
			boxIndexes[string(key)] = index
			summary.Boxes = append(summary.Boxes, b.Box)
		}
		entries[i].BoxIndex = index
		layout = appendList(appendText(appendText(layout, b.Name), b.Type), b.Whole)
		layout = appendNumber(layout, index)
	}
	hash := xxh3.Hash128(layout).Bytes()
	summary.Layout = hex.EncodeToString(hash[:])
	return summary, entries
}

func appendNumber[N int | int64](to []byte, n N) []byte { return binary.AppendUvarint(to, uint64(n)) }

func appendText(to []byte, text string) []byte { return append(appendNumber(to, len(text)), text...) }

func appendList(to []byte, list []int64) []byte {
	to = appendNumber(to, len(list))
	for _, n := range list {
		to = appendNumber(to, n)
	}
	return to
}

// Search returns the index of the first entry with that name, or of where it would be.
func Search(entries []Entry, name string) int {
	i, _ := slices.BinarySearchFunc(entries, name, func(e Entry, name string) int { return strings.Compare(e.Name, name) })
	return i
}
