package weights

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"

	"github.com/dustin/go-humanize/english"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/ckpt/ckpt/internal/parallel"
	"github.com/ckpt/ckpt/internal/safetensors"
)

var (
	// IndexName fits an index. A variant, such as fp16, may stand before the first extension or the last.
	IndexName = regexp.MustCompile(`(?i)\.(safetensors\.index|index\.safetensors)(\.[^./]+)?\.json$`)
	// ShardName captures the stem, the number, the count and the rest.
	ShardName = regexp.MustCompile(`^(.*-)(\d{5})-of-(\d{5,6})((?:\.[^./]+)?\.safetensors)$`)
	// RankName is a file of one rank of PyTorch's DCP. It captures the folder, the rank and the rest.
	RankName = regexp.MustCompile(`^(.*/|)shard-(\d{5})-(model-\d{5}-of-\d{5}\.safetensors)$`)

	// ErrIncomplete is matched by the error for a model that lacks a file or a tensor.
	ErrIncomplete = errors.New("the model is incomplete")
)

// A Set is the tensors of one model: those of an index, of numbered shards, or
// of a file that stands alone.
type Set struct {
	First   *File // the index, if there is one
	Files   []*File
	Weights []Weight
	Notes   []string
	// PassedOverFor is the index that speaks for the folder and does not list this file.
	PassedOverFor *File
	Err           error
}

// A Folder is safetensors files and their indexes, on disk or in a checkpoint.
type Folder struct {
	Files []*File
	// Find returns nil if there is no such file. It prefers that rank's, and may know of
	// more than files.
	Find func(name string, rank int) *File
}

// Sets sorts the files into models. Each set has its own error, so that the caller can
// do without one that it does not need. An index that has an error speaks for nothing.
func (f Folder) Sets(ctx context.Context) (sets []*Set) {
	_ = parallel.Each(ctx, 16, len(f.Files), func(_ context.Context, i int) error {
		if !IndexName.MatchString(f.Files[i].Name) {
			_, _ = f.Files[i].ReadHeader(ctx) // the file keeps the result for its set
		}
		return nil
	})

	isTaken, indexOf := map[*File]bool{}, map[string]*File{}
	add := func(set *Set) {
		sets = append(sets, set)
		for _, file := range set.Files {
			isTaken[file] = true
		}
	}
	for _, index := range f.Files {
		if !IndexName.MatchString(index.Name) {
			continue
		}
		isTaken[index] = true
		set := &Set{First: index}
		set.Err = f.takeIndexed(ctx, set)
		if set.Err != nil {
			set.Files = nil
		} else if slices.ContainsFunc(sets, set.repeats) {
			continue
		} else {
			indexOf[path.Dir(index.Name)] = index
		}
		add(set)
	}
	for _, file := range f.Files {
		if isTaken[file] {
			continue
		}
		set := &Set{First: file, Files: []*File{file}, PassedOverFor: indexOf[folderOf(file.Name)]}
		if set.PassedOverFor == nil || RankName.MatchString(file.Name) { // one rank's slices are of no use alone
			set.Err = f.gatherShards(set)
		}
		if set.Err == nil {
			set.Err = set.takeAll(ctx)
		}
		add(set)
	}
	return sets
}

// folderOf counts DCP's subfolder "sharded" as its parent, where DCP puts the joined copy.
func folderOf(name string) string {
	dir := path.Dir(name)
	if path.Base(dir) == "sharded" && RankName.MatchString(name) {
		return path.Dir(dir)
	}
	return dir
}

// repeats reports whether other is another rank's copy of the index, for the same files.
func (s *Set) repeats(other *Set) bool {
	return s.First.Name == other.First.Name && slices.Equal(s.Files, other.Files)
}

// takeIndexed takes each tensor from the file that the index names, and from no other.
func (f Folder) takeIndexed(ctx context.Context, s *Set) error {
	index := s.First
	shardOf, err := ReadIndex(ctx, index)
	if err != nil {
		return fmt.Errorf("%s: %w", index.Label, err)
	}
	var pieces []Piece
	for _, shard := range slices.Compact(slices.Sorted(maps.Values(shardOf))) {
		file := f.Find(path.Join(path.Dir(index.Name), shard), index.Rank)
		if file == nil {
			return fmt.Errorf("%s: %w: its shard %s is missing", index.Label, ErrIncomplete, shard)
		}
		all, err := file.pieces(ctx)
		if err != nil {
			return err
		}
		listed := slices.DeleteFunc(all, func(p Piece) bool { return shardOf[p.Name] != shard })
		if extra := len(all) - len(listed); extra > 0 {
			s.Notes = append(s.Notes, fmt.Sprintf("passed over %s of %s, which the index does not put there", english.Plural(extra, "tensor", ""), file.Label))
		}
		s.Files, pieces = append(s.Files, file), append(pieces, listed...)
	}
	for _, p := range pieces {
		delete(shardOf, p.Name)
	}
	if len(shardOf) > 0 {
		name := slices.Min(slices.Collect(maps.Keys(shardOf)))
		return fmt.Errorf("%s: %w: the tensor %q is not in %s, where the index puts it", index.Label, ErrIncomplete, name, shardOf[name])
	}
	s.Weights, err = joinPieces(pieces)
	return err
}

// ReadIndex returns the file of each tensor.
func ReadIndex(ctx context.Context, file *File) (map[string]string, error) {
	if file.Size > safetensors.MaxHeaderBytes {
		return nil, fmt.Errorf("%w: the index is larger than the limit of %d bytes", safetensors.ErrFormat, safetensors.MaxHeaderBytes)
	}
	var text []byte
	err := file.read(ctx, func(r io.Reader) (err error) {
		text, err = io.ReadAll(transform.NewReader(r, unicode.BOMOverride(transform.Nop)))
		return err
	})
	if err != nil {
		return nil, err
	}
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if err := json.Unmarshal(text, &index); err != nil {
		return nil, fmt.Errorf("%w: not an index: %w", safetensors.ErrFormat, err)
	}
	if len(index.WeightMap) == 0 {
		return nil, fmt.Errorf("%w: the index has no weight_map", safetensors.ErrFormat)
	}
	for name, shard := range index.WeightMap {
		if !filepath.IsLocal(shard) {
			return nil, fmt.Errorf("%w: the shard %q is outside the index's directory", safetensors.ErrFormat, shard)
		}
		index.WeightMap[name] = path.Clean(shard)
	}
	return index.WeightMap, nil
}

// gatherShards adds the files that belong with the set's first by their names.
func (f Folder) gatherShards(s *Set) error {
	if RankName.MatchString(s.First.Name) {
		return f.gatherRanks(s)
	}
	match := ShardName.FindStringSubmatch(s.First.Name)
	if match == nil {
		return nil
	}
	count, _ := strconv.Atoi(match[3])
	nameOf := func(number int) string { return fmt.Sprintf("%s%05d-of-%s%s", match[1], number, match[3], match[4]) }
	first := 1
	if f.Find(nameOf(0), s.First.Rank) != nil { // some writers count from 0
		first = 0
	}
	for number := first; number <= count; number++ {
		file := f.Find(nameOf(number), s.First.Rank)
		switch {
		case file == nil && number < first+count:
			return fmt.Errorf("%s: %w: its shard %s is missing", s.First.Label, ErrIncomplete, path.Base(nameOf(number)))
		case file == nil || file == s.First:
		case slices.Contains(f.Files, file):
			s.Files = append(s.Files, file)
		default:
			s.Notes = append(s.Notes, fmt.Sprintf("%s was not named, so the model is incomplete", file.Label))
		}
	}
	return nil
}

// gatherRanks adds the files of all DCP ranks. A rank writes only those that it has tensors for.
func (f Folder) gatherRanks(s *Set) error {
	dir := RankName.FindStringSubmatch(s.First.Name)[1]
	ranks, shards := map[string]bool{}, map[string]bool{}
	s.Files = nil
	for _, file := range f.Files {
		match := RankName.FindStringSubmatch(file.Name)
		if match != nil && match[1] == dir && f.Find(file.Name, s.First.Rank) == file {
			s.Files, ranks[match[2]], shards[match[3]] = append(s.Files, file), true, true
		}
	}
	// The slices of the first ranks would pass for smaller tensors.
	last, _ := strconv.Atoi(slices.Max(slices.Collect(maps.Keys(ranks))))
	for shard := range shards {
		if next := f.Find(fmt.Sprintf("%sshard-%05d-%s", dir, last+1, shard), s.First.Rank); next != nil {
			return fmt.Errorf("%s: %w: DCP's slices in %s were not named; name the folder", s.First.Label, ErrIncomplete, next.Label)
		}
	}
	count, _ := strconv.Atoi(ShardName.FindStringSubmatch(s.First.Name)[3])
	for number := 1; number <= count; number++ {
		if shard := fmt.Sprintf("model-%05d-of-%05d.safetensors", number, count); !shards[shard] {
			return fmt.Errorf("%s: %w: every rank's %s is missing", s.First.Label, ErrIncomplete, shard)
		}
	}
	s.Notes = append(s.Notes, fmt.Sprintf("%s: joined the slices of %s; DCP does not record how many there were",
		s.First.Label, english.Plural(len(ranks), "rank", "")))
	return nil
}

// takeAll takes every tensor of the set's files.
func (s *Set) takeAll(ctx context.Context) (err error) {
	var pieces []Piece
	for _, file := range s.Files {
		found, err := file.pieces(ctx)
		if err != nil {
			return err
		}
		pieces = append(pieces, found...)
	}
	s.Weights, err = joinPieces(pieces)
	return err
}
