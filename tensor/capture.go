package tensor

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/mem"
)

// Kind is the Kind of the shares that a Scope saves.
const Kind = "tensors"

const (
	extension = ".safetensors"
	shardStem = "shards"
	// Several files keep a store busy where one stream cannot.
	wantedFiles       = 8
	minFileSize       = 32 << 20
	maxFileSize       = 4 << 30
	maxTensorsPerFile = 100_000
	// maxExtraFiles bounds the files that all ranks together add to keep tensors aligned.
	maxExtraFiles = 1024
)

// Capture implements [checkpoint.Snapshotter]. Only an asynchronous save copies the
// variables, into a buffer that the Scope keeps for the next one.
func (s *Scope) Capture(_ context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	files, err := s.planFiles(req.Rank, max(1, req.WorldSize))
	if err != nil {
		return nil, err
	}
	snapshot := &checkpoint.Snapshot{Kind: Kind}
	if req.WorldSize > 1 {
		snapshot.Shared = s.describeReplicated()
	}
	for _, f := range files {
		write := func(_ context.Context, w io.Writer) error { return f.write(w) }
		snapshot.Files = append(snapshot.Files, checkpoint.File{Name: f.name, SizeHint: f.size, Write: write, Stable: f.data, Scan: f.scan})
	}
	if err := describeShards(snapshot, files, req.WorldSize); err != nil {
		return nil, err
	}
	if req.Async {
		snapshot.Release, err = s.freeze(files)
	}
	snapshot.Shards = listShards(files)
	return snapshot, err
}

// listShards lets the Saver check that the ranks' shards make whole tensors.
func listShards(files []*file) (shards []checkpoint.Shard) {
	for _, f := range files {
		for i, v := range f.variables {
			if v.shard != nil {
				shards = append(shards, checkpoint.Shard{
					Name: v.name, Type: string(v.dtype), Whole: v.shard.Whole, Offset: v.shard.Offset, Shape: v.shape, Data: f.data[i],
				})
			}
		}
	}
	return shards
}

// describeReplicated hashes all that dealTo goes by, once the variables are sorted.
func (s *Scope) describeReplicated() (description string) {
	hash := xxh3.New()
	for _, v := range s.persistables {
		if v.shard == nil {
			fmt.Fprintf(hash, "%q %s %v", v.name, v.dtype, v.shape)
			description = fmt.Sprintf("%016x", hash.Sum64())
		}
	}
	return description
}

// freeze points the files at a copy of their data.
func (s *Scope) freeze(files []*file) (release func(), err error) {
	var live [][]byte
	for _, f := range files {
		live = append(live, f.data...)
	}
	b, copies, err := s.borrow(live)
	if err != nil {
		return nil, err
	}
	moves := make([]mem.Move, len(live))
	for i := range moves {
		moves[i] = mem.Move{To: copies[i], From: live[i]}
	}
	mem.Copy(moves)
	for _, f := range files {
		copies = copies[copy(f.data, copies):]
	}
	b.keep = true
	return func() { s.giveBack(b) }, nil
}

// planFiles lays out what one rank writes: its shards, and its part of the rest.
func (s *Scope) planFiles(rank, worldSize int) ([]*file, error) {
	slices.SortStableFunc(s.persistables, func(a, b *variable) int { return strings.Compare(a.name, b.name) })
	var replicated, sharded []*variable
	for _, v := range s.persistables {
		if v.shard == nil {
			replicated = append(replicated, v)
		} else {
			sharded = append(sharded, v)
		}
	}
	files, err := splitIntoFiles("tensors", dealTo(rank, worldSize, replicated), worldSize)
	if err != nil {
		return nil, err
	}
	shardFiles, err := splitIntoFiles(shardStem, sharded, worldSize)
	return append(files, shardFiles...), err
}

func isShardFile(f *checkpoint.StoredFile) bool { return strings.HasPrefix(f.Name(), shardStem) }

// dealTo hands each variable, largest first, to the rank with the fewest bytes so
// far. Every rank computes the same deal. Each loading rank reads every file of it, so
// little data goes to few ranks.
func dealTo(rank, worldSize int, variables []*variable) []*variable {
	if worldSize == 1 {
		return variables
	}
	slices.SortStableFunc(variables, func(a, b *variable) int { return cmp.Compare(len(b.value.data), len(a.value.data)) })
	loads := make([]int, min(worldSize, max(wantedFiles, totalSize(variables)/minFileSize)))
	var mine []*variable
	for _, v := range variables {
		lightest := slices.Index(loads, slices.Min(loads))
		loads[lightest] += len(v.value.data)
		if lightest == rank {
			mine = append(mine, v)
		}
	}
	return mine
}

func totalSize(variables []*variable) (total int) {
	for _, v := range variables {
		total += len(v.value.data)
	}
	return total
}

// countForFile returns how many of the first variables make a file of about target bytes.
//
// What follows a ragged tensor in a file is out of line with its memory, and reaches a disk only
// through a copy. So a file takes just one ragged tensor of minApart bytes or more.
func countForFile(variables []*variable, target, minApart int) (count int) {
	hasRagged := false
	for size := 0; count < min(len(variables), maxTensorsPerFile) && size < target; count++ {
		next := len(variables[count].value.data)
		isRagged := next >= minApart && isLargeAndRagged(next)
		// A tensor that fills a file by itself gets its own.
		if count > 0 && next >= target || isRagged && hasRagged {
			break
		}
		size, hasRagged = size+next, hasRagged || isRagged
	}
	return count
}

func splitIntoFiles(stem string, variables []*variable, worldSize int) ([]*file, error) {
	total := totalSize(variables)
	target := min(max(total/wantedFiles, minFileSize), maxFileSize)
	var files []*file
	for len(variables) > 0 {
		count := countForFile(variables, target, total/maxExtraFiles*worldSize)
		f, err := layOut(variables[:count])
		if err != nil {
			return nil, err
		}
		files, variables = append(files, f), variables[count:]
	}
	for i, f := range files {
		f.name = stem + extension
		if len(files) > 1 {
			f.name = fmt.Sprintf("%s-%05d-of-%05d%s", stem, i+1, len(files), extension)
		}
	}
	return files, nil
}
