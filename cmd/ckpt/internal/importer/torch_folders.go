package importer

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/torchfile"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/weights"
)

var (
	// torchWeightsName fits the files that from_pretrained looks for.
	torchWeightsName = regexp.MustCompile(`^((diffusion_)?pytorch|adapter)_model(-\d{5}-of-\d{5})?\.bin$`)
	torchExtension   = ending(`pt|pth|bin|ckpt`)
	torchIndexName   = regexp.MustCompile(`\.bin\.index\.json$`)
	// torchShardName captures the stem and the count.
	torchShardName = regexp.MustCompile(`^(.*-)\d{5}-of-(\d{5})\.bin$`)
)

// A torchInput is a file of torch.save or a DCP folder, found within a folder that was named.
type torchInput struct {
	location
	isDCP bool
}

// isWholeTorchFile is false for what torch.save wrote of one rank's part of a checkpoint.
func isWholeTorchFile(name string, head []byte) bool {
	if isDCPName(name) || zeroPartName.MatchString(name) || bytes.HasPrefix(head, []byte(weights.LfsPointer)) {
		return false
	}
	return torchfile.Starts(head) || torchWeightsName.MatchString(name) || bytes.HasPrefix(head, []byte("PK\x03\x04")) && torchExtension.MatchString(name)
}

func isDCPName(name string) bool {
	return strings.HasSuffix(name, ".distcp") || torchfile.MetadataName.MatchString(name)
}

func childNames(dir string) (names []string, err error) {
	children, err := os.ReadDir(dir)
	for _, child := range children {
		names = append(names, child.Name())
	}
	return names, err
}

// addFolder adds a folder that the user named. PyTorch's files count only if it has no other
// weights, since they then mostly repeat those.
func (im *importer) addFolder(ctx context.Context, at location) error {
	before := im.weightFiles
	im.foundTorch = nil
	if err := im.addDir(ctx, at, nil); err != nil {
		return err
	}
	found := im.foundTorch
	isModel := func(in torchInput) bool { return torchWeightsName.MatchString(filepath.Base(in.path)) }
	models := slices.DeleteFunc(slices.Clone(found), func(in torchInput) bool { return !isModel(in) })
	switch {
	case im.weightFiles > before || len(found) == 0:
		im.skipTorch(found)
		return nil
	case len(models) > 0 && (models[0].prefix == "" || models[0].prefix == models[len(models)-1].prefix):
		return im.addModelFolder(ctx, found, models[0].prefix, isModel)
	case len(found) > 1:
		return fmt.Errorf("%s holds %d checkpoints of PyTorch, such as %s and %s; name the one to import",
			at.path, len(found), found[0].path, found[len(found)-1].path)
	case found[0].isDCP:
		return im.addDCP(ctx, found[0].location)
	}
	return im.addFile(ctx, found[0].location, torchFormat)
}

func (im *importer) skipTorch(inputs []torchInput) {
	for _, in := range inputs {
		im.notef("skipped %s, which PyTorch wrote beside other weights; name it to import it", in.path)
	}
}

// addModelFolder adds a folder of Transformers or PEFT. Each file beside the weights, such as
// optimizer.pt, goes under its name.
func (im *importer) addModelFolder(ctx context.Context, found []torchInput, prefix string, isModel func(torchInput) bool) error {
	for i, in := range found {
		var err error
		switch {
		case in.prefix != prefix || in.isDCP:
			im.skipTorch(found[i : i+1])
		case isModel(in):
			err = im.addFile(ctx, in.location, torchFormat)
		default:
			err = im.addBesideModel(ctx, in.location)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (im *importer) addBesideModel(ctx context.Context, at location) error {
	contents, err := im.readTorchFile(ctx, at.path)
	switch {
	case err != nil:
		return err
	case contents.Value == nil && len(contents.Unknown) > 0: // such as the Trainer's arguments
		im.notef("skipped %s: %s", at.path, contents.Unknown[0])
		return nil
	case at.part != "":
		im.skipTorch([]torchInput{{location: at}})
		return nil
	}
	at.part = stem(at.path)
	return im.addToState(at, contents)
}

// addTorchIndex adds the shards that an index lists.
func (im *importer) addTorchIndex(ctx context.Context, at location) error {
	local := &localWeights{known: map[string]*weights.File{}}
	shardOf, err := weights.ReadIndex(ctx, local.lookUp(filepath.ToSlash(at.path), 0))
	if err != nil {
		return fmt.Errorf("%s: %w", at.path, err)
	}
	for _, shard := range slices.Compact(slices.Sorted(maps.Values(shardOf))) {
		if err := im.addFile(ctx, location{path: filepath.Join(filepath.Dir(at.path), shard), part: at.part}, torchFormat); err != nil {
			return err
		}
	}
	return nil
}

// checkTorchShards refuses some of a model's numbered shards without the others.
func (im *importer) checkTorchShards() error {
	checked := map[string]bool{}
	for at := range im.seen {
		match := torchShardName.FindStringSubmatch(at.path)
		if match == nil || checked[at.part+"="+match[1]] {
			continue
		}
		checked[at.part+"="+match[1]] = true
		count, _ := strconv.Atoi(match[2])
		for number := 1; number <= count; number++ {
			if at.path = fmt.Sprintf("%s%05d-of-%s.bin", match[1], number, match[2]); !im.seen[at] {
				return fmt.Errorf("%w: its shard %s is missing, or was not named", weights.ErrIncomplete, at.path)
			}
		}
	}
	return nil
}
