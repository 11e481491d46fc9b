package convert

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
	// A variant, such as fp16, may stand before the first extension or the last.
	indexName = regexp.MustCompile(`(?i)\.(safetensors\.index|index\.safetensors)(\.[^./]+)?\.json$`)
	// shardName captures the stem, the number, the count and the rest.
	shardName = regexp.MustCompile(`^(.*-)(\d{5})-of-(\d{5,6})((?:\.[^./]+)?\.safetensors)$`)
	// rankName is a file of one rank of PyTorch's DCP. It captures the folder, the rank and the rest.
	rankName = regexp.MustCompile(`^(.*/|)shard-(\d{5})-(model-\d{5}-of-\d{5}\.safetensors)$`)

	errIncomplete = errors.New("the model is incomplete")
)

// A weightSet is the tensors of one model: those of an index, of numbered shards, or
// of a file that stands alone.
type weightSet struct {
	first   *weightFile // the index, if there is one
	files   []*weightFile
	weights []weight
	notes   []string
	// passedOverFor is the index that speaks for the folder and does not list this file.
	passedOverFor *weightFile
	err           error
}

// A weightFolder is safetensors files and their indexes, on disk or in a checkpoint.
type weightFolder struct {
	files []*weightFile
	// find returns nil if there is no such file. It prefers that rank's, and may know of
	// more than files.
	find func(name string, rank int) *weightFile
}

// sets sorts the files into models. Each set has its own error, so that the caller can
// do without one that it does not need. An index that has an error speaks for nothing.
func (f weightFolder) sets(ctx context.Context) (sets []*weightSet) {
	_ = parallel.Each(ctx, 16, len(f.files), func(_ context.Context, i int) error {
		if !indexName.MatchString(f.files[i].name) {
			_, _ = f.files[i].readHeader(ctx) // the file keeps the result for its set
		}
		return nil
	})

	isTaken, indexOf := map[*weightFile]bool{}, map[string]*weightFile{}
	add := func(set *weightSet) {
		sets = append(sets, set)
		for _, file := range set.files {
			isTaken[file] = true
		}
	}
	for _, index := range f.files {
		if !indexName.MatchString(index.name) {
			continue
		}
		isTaken[index] = true
		set := &weightSet{first: index}
		set.err = f.takeIndexed(ctx, set)
		if set.err != nil {
			set.files = nil
		} else if slices.ContainsFunc(sets, set.repeats) {
			continue
		} else {
			indexOf[path.Dir(index.name)] = index
		}
		add(set)
	}
	for _, file := range f.files {
		if isTaken[file] {
			continue
		}
		set := &weightSet{first: file, files: []*weightFile{file}, passedOverFor: indexOf[folderOf(file.name)]}
		if set.passedOverFor == nil || rankName.MatchString(file.name) { // one rank's slices are of no use alone
			set.err = f.gatherShards(set)
		}
		if set.err == nil {
			set.err = set.takeAll(ctx)
		}
		add(set)
	}
	return sets
}

// folderOf counts DCP's subfolder "sharded" as its parent, where DCP puts the joined copy.
func folderOf(name string) string {
	dir := path.Dir(name)
	if path.Base(dir) == "sharded" && rankName.MatchString(name) {
		return path.Dir(dir)
	}
	return dir
}

// repeats reports whether other is another rank's copy of the index, for the same files.
func (s *weightSet) repeats(other *weightSet) bool {
	return s.first.name == other.first.name && slices.Equal(s.files, other.files)
}

// takeIndexed takes each tensor from the file that the index names, and from no other.
func (f weightFolder) takeIndexed(ctx context.Context, s *weightSet) error {
	index := s.first
	shardOf, err := readIndex(ctx, index)
	if err != nil {
		return fmt.Errorf("%s: %w", index.label, err)
	}
	var pieces []piece
	for _, shard := range slices.Compact(slices.Sorted(maps.Values(shardOf))) {
		file := f.find(path.Join(path.Dir(index.name), shard), index.rank)
		if file == nil {
			return fmt.Errorf("%s: %w: its shard %s is missing", index.label, errIncomplete, shard)
		}
		all, err := file.pieces(ctx)
		if err != nil {
			return err
		}
		listed := slices.DeleteFunc(all, func(p piece) bool { return shardOf[p.Name] != shard })
		if extra := len(all) - len(listed); extra > 0 {
			s.notes = append(s.notes, fmt.Sprintf("passed over %s of %s, which the index does not put there", english.Plural(extra, "tensor", ""), file.label))
		}
		s.files, pieces = append(s.files, file), append(pieces, listed...)
	}
	for _, p := range pieces {
		delete(shardOf, p.Name)
	}
	if len(shardOf) > 0 {
		name := slices.Min(slices.Collect(maps.Keys(shardOf)))
		return fmt.Errorf("%s: %w: the tensor %q is not in %s, where the index puts it", index.label, errIncomplete, name, shardOf[name])
	}
	s.weights, err = joinPieces(pieces)
	return err
}

// readIndex returns the file of each tensor.
func readIndex(ctx context.Context, file *weightFile) (map[string]string, error) {
	if file.size > safetensors.MaxHeaderBytes {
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
func (f weightFolder) gatherShards(s *weightSet) error {
	if rankName.MatchString(s.first.name) {
		return f.gatherRanks(s)
	}
	match := shardName.FindStringSubmatch(s.first.name)
	if match == nil {
		return nil
	}
	count, _ := strconv.Atoi(match[3])
	nameOf := func(number int) string { return fmt.Sprintf("%s%05d-of-%s%s", match[1], number, match[3], match[4]) }
	first := 1
	if f.find(nameOf(0), s.first.rank) != nil { // some writers count from 0
		first = 0
	}
	for number := first; number <= count; number++ {
		file := f.find(nameOf(number), s.first.rank)
		switch {
		case file == nil && number < first+count:
			return fmt.Errorf("%s: %w: its shard %s is missing", s.first.label, errIncomplete, path.Base(nameOf(number)))
		case file == nil || file == s.first:
		case slices.Contains(f.files, file):
			s.files = append(s.files, file)
		default:
			s.notes = append(s.notes, fmt.Sprintf("%s was not named, so the model is incomplete", file.label))
		}
	}
	return nil
}

// gatherRanks adds the files of all DCP ranks. A rank writes only those that it has tensors for.
func (f weightFolder) gatherRanks(s *weightSet) error {
	dir := rankName.FindStringSubmatch(s.first.name)[1]
	ranks, shards := map[string]bool{}, map[string]bool{}
	s.files = nil
	for _, file := range f.files {
		match := rankName.FindStringSubmatch(file.name)
		if match != nil && match[1] == dir && f.find(file.name, s.first.rank) == file {
			s.files, ranks[match[2]], shards[match[3]] = append(s.files, file), true, true
		}
	}
	// The slices of the first ranks would pass for smaller tensors.
	last, _ := strconv.Atoi(slices.Max(slices.Collect(maps.Keys(ranks))))
	for shard := range shards {
		if next := f.find(fmt.Sprintf("%sshard-%05d-%s", dir, last+1, shard), s.first.rank); next != nil {
			return fmt.Errorf("%s: %w: DCP's slices in %s were not named; name the folder", s.first.label, errIncomplete, next.label)
		}
	}
	count, _ := strconv.Atoi(shardName.FindStringSubmatch(s.first.name)[3])
	for number := 1; number <= count; number++ {
		if shard := fmt.Sprintf("model-%05d-of-%05d.safetensors", number, count); !shards[shard] {
			return fmt.Errorf("%s: %w: every rank's %s is missing", s.first.label, errIncomplete, shard)
		}
	}
	s.notes = append(s.notes, fmt.Sprintf("%s: joined the slices of %s; DCP does not record how many there were",
		s.first.label, english.Plural(len(ranks), "rank", "")))
	return nil
}

// takeAll takes every tensor of the set's files.
func (s *weightSet) takeAll(ctx context.Context) (err error) {
	var pieces []piece
	for _, file := range s.files {
		found, err := file.pieces(ctx)
		if err != nil {
			return err
		}
		pieces = append(pieces, found...)
	}
	s.weights, err = joinPieces(pieces)
	return err
}
