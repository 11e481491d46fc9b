// Package foreign recognizes other programs' checkpoints by their names, so that a trainer
// does not take their folder for an empty root.
package foreign

import (
	"context"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/incompatible"
)

const (
	// maxDepth reaches lightning_logs/version_0/checkpoints.
	maxDepth    = 3
	maxListings = 16
)

// A kind is one program's checkpoints. Patterns match a name in lower case, which for a
// folder ends with a slash.
type kind struct {
	pattern *regexp.Regexp
	// isMember means that the checkpoint is the folder that holds the name.
	isMember bool
	what     string
	// before is what the advice to import it begins with.
	before string
}

const (
	trainerWay   = "pass it to ckpt.transformers.train as resume_from_checkpoint, or "
	lightningWay = "pass it to Lightning's fit as ckpt_path, or "
	converting   = "convert it to safetensors, as `ckpt import` explains when it is given one, and "
)

// kinds lists the most telling first.
var kinds = []kind{
	{regexp.MustCompile(`^checkpoint-\d+/$`), false, "a checkpoint of the Transformers Trainer", trainerWay},
	{regexp.MustCompile(`^trainer_state\.json$`), true, "a checkpoint of the Transformers Trainer", trainerWay},
	{regexp.MustCompile(`\.distcp$`), true, "a checkpoint of torch.distributed.checkpoint", ""},
	{regexp.MustCompile(`^(_checkpoint_metadata|manifest\.ocdbt)$`), true, "an Orbax checkpoint", converting},
	{regexp.MustCompile(`^global_step\d+/$`), false, "a DeepSpeed checkpoint", converting},
	{regexp.MustCompile(`_(model|optim)_states\.pt$`), true, "a DeepSpeed checkpoint", converting},
	{regexp.MustCompile(`.\.ckpt/?$`), false, "a Lightning checkpoint", lightningWay},
	{regexp.MustCompile(`\.keras$|\.weights\.h5$|(model|weights|checkpoint|ckpt|epoch).*\.(h5|hdf5)$`), false, "a Keras checkpoint", converting},
	{regexp.MustCompile(`\.data-\d{5}-of-\d{5}$`), false, "a TensorFlow checkpoint", converting},
	// Files of tokens end with .bin too.
	{regexp.MustCompile(`\.(pt|pth)(\.tar)?$|(model|weights|checkpoint|ckpt|optimizer).*\.(bin|tar)$`), false, "a file of torch.save", ""},
	{regexp.MustCompile(`\.safetensors$`), false, "a file of weights", ""},
	{regexp.MustCompile(`\.(pdparams|pdopt)$`), false, "a Paddle checkpoint", ""},
	{regexp.MustCompile(`(model|weights|checkpoint|ckpt).*\.(msgpack|npz|pkl|pickle)$`), false, "a file of weights", converting},
}

var (
	passedOver = regexp.MustCompile(`(?i)^([._].*|data|datasets?)$`)
	promising  = regexp.MustCompile(`(?i)ckpt|checkpoint|model|lightning|version|step|epoch|save|^\d+$`)
)

// Check fails if no writer has opened the root yet, and it holds another program's
// checkpoints. It writes nothing. A root that has been opened costs it one request.
//
// Files that came after the first writer are that job's own, such as the folder that a
// Trainer was writing when it was killed, and must not keep the job from restarting.
func Check(ctx context.Context, root fs.FS) error {
	if isOpened, err := fs.Exists(ctx, root, format.IdentityDir); isOpened || err != nil {
		return err
	}
	pending := []string{"."}
	for listings := 0; len(pending) > 0 && listings < maxListings; listings++ {
		dir := pending[0]
		pending = pending[1:]
		entries, err := root.List(ctx, dir)
		// A folder below may be another user's, as lost+found is.
		if err != nil && (dir == "." || fs.IsTransient(err) || ctx.Err() != nil) {
			return err
		}
		if isRoot(dir, entries) {
			continue
		}
		if err := refusal(root, dir, entries); err != nil {
			return err
		}
		pending = append(pending, subfolders(dir, entries)...)
		slices.SortStableFunc(pending, func(a, b string) int { return lateness(a) - lateness(b) })
	}
	return nil
}

// isRoot reports whether the folder is one of ours. At the top, ranks that wait to open it
// may have left their own files.
func isRoot(dir string, entries []fs.Entry) bool {
	return slices.ContainsFunc(entries, func(e fs.Entry) bool {
		return e.IsDir && format.IsReserved(e.Name) && (dir != "." || strings.HasPrefix(e.Name, format.CheckpointPrefix))
	})
}

// subfolders returns those worth a listing, the last by name first.
func subfolders(dir string, entries []fs.Entry) (names []string) {
	for _, e := range slices.Backward(entries) {
		if name := path.Join(dir, e.Name); e.IsDir && !passedOver.MatchString(e.Name) && strings.Count(name, "/") < maxDepth && len(names) < 1000 {
			names = append(names, name)
		}
	}
	return names
}

func lateness(dir string) int {
	if promising.MatchString(path.Base(dir)) {
		return 0
	}
	return 1
}

func refusal(root fs.FS, dir string, entries []fs.Entry) error {
	for _, k := range kinds {
		name := k.highestIn(entries)
		if name == "" {
			continue
		}
		found := path.Join(dir, name)
		if k.isMember {
			found = dir
		}
		if found == "." {
			found = root.String()
		} else {
			found = strings.TrimSuffix(root.String(), "/") + "/" + found
		}
		advice := k.before + "bring it in with `ckpt import --step STEP " + root.String() + " PATH`, where PATH is its place on a local disk"
		return incompatible.Errorf("it has no checkpoint of ckpt's, so training would start at step 0, but %s is %s. "+
			"To go on from that, %s. To start afresh, or to load it yourself, use an empty folder as the root", found, k.what, advice)
	}
	return nil
}

// highestIn returns the name that matches and, going by its length first, has the highest number.
func (k kind) highestIn(entries []fs.Entry) (highest string) {
	for _, e := range entries {
		name := strings.ToLower(e.Name)
		if e.IsDir {
			name += "/"
		}
		if len(e.Name) >= len(highest) && k.pattern.MatchString(name) {
			highest = e.Name
		}
	}
	return highest
}
