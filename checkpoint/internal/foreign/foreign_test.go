package foreign_test

import (
	"context"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint/internal/foreign"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
)

// A watched store counts its listings, and fails those of one folder.
type watched struct {
	fs.FS
	listings int
	failing  string
	err      error
}

func (w *watched) List(ctx context.Context, dir string) ([]fs.Entry, error) {
	w.listings++
	if dir == w.failing {
		return nil, w.err
	}
	return w.FS.List(ctx, dir)
}

func holding(t *testing.T, names ...string) fs.FS {
	root := memfs.NewBucket()
	for _, name := range names {
		require.NoError(t, fs.WriteFile(t.Context(), root, name, []byte("x")))
	}
	return root
}

func TestOtherProgramsCheckpointsAreRefusedByName(t *testing.T) {
	for want, names := range map[string][]string{
		"checkpoint-1000 is a checkpoint of the Transformers Trainer": {"checkpoint-500/optimizer.pt", "checkpoint-1000/optimizer.pt"},
		"as resume_from_checkpoint":                                   {"trainer_state.json", "model.safetensors"},
		"checkpoints/last.ckpt is a Lightning checkpoint":             {"lightning_logs/version_3/checkpoints/last.ckpt"},
		"run/step-9 is a checkpoint of torch.distributed.checkpoint":  {"run/step-9/.metadata", "run/step-9/__0_0.distcp"},
		"100 is an Orbax checkpoint":                                  {"100/_CHECKPOINT_METADATA"},
		"global_step7 is a DeepSpeed checkpoint":                      {"latest", "global_step7/mp_rank_00_model_states.pt"},
		"checkpoint.tar is a file of torch.save":                      {"checkpoint.tar"},
		"a.pdparams is a Paddle checkpoint":                           {"a.pdparams"},
		"flax_model.msgpack is a file of weights":                     {"flax_model.msgpack"},
		"best.keras is a Keras checkpoint":                            {"best.keras"},
		"07.weights.h5 is a Keras checkpoint":                         {"07.weights.h5"},
		"is a TensorFlow checkpoint":                                  {"ckpt-3.data-00000-of-00001"},
		"ckpt-00000001.pt is a file of torch.save":                    {"ckpt-00000001.pt"},
		"out/Best.PTH is a file of torch.save":                        {"out/Best.PTH"},
		"pytorch_model.bin is a file of torch.save":                   {"pytorch_model.bin"},
		"a/b/x.safetensors is a file of weights":                      {"a/b/x.safetensors", ".ckpt/launches/waiting"},
	} {
		err := foreign.Check(t.Context(), holding(t, names...))
		require.ErrorContains(t, err, want)
	}
}

func TestUnrelatedFilesAreNoObstacle(t *testing.T) {
	for _, names := range [][]string{
		{"train.bin", "notes.txt", "images.h5", "logs/events.out"},
		{"data/processed/training.pt", ".venv/lib/hook.pth", "_scratch/model.safetensors"},
		{"other-run/ckpt-00000001/model/tensors.safetensors", "other-run/best.pt"},
		{"ckpt-00000001/model/tensors.safetensors", "best.pt"},
	} {
		require.NoError(t, foreign.Check(t.Context(), holding(t, names...)), names)
	}
}

func TestSearchIsShortAndTriesLikelyFoldersFirst(t *testing.T) {
	var names []string
	for i := range 200 {
		names = append(names, fmt.Sprintf("sample%d/a/image.png", i))
	}
	root := &watched{FS: holding(t, names...)}
	require.NoError(t, foreign.Check(t.Context(), root))
	require.LessOrEqual(t, root.listings, 16)
	require.ErrorContains(t, foreign.Check(t.Context(), holding(t, append(names, "checkpoints/9.pt")...)), "9.pt")

	root = &watched{FS: holding(t, format.IdentityDir+"/"+format.RecordFile, "checkpoint-5/optimizer.pt")}
	require.NoError(t, foreign.Check(t.Context(), root))
	require.Zero(t, root.listings)
}

func TestOutageIsNotTakenForAnEmptyFolder(t *testing.T) {
	root := &watched{FS: holding(t, "run/last.pt"), failing: "run", err: fs.Transient(os.ErrDeadlineExceeded)}
	require.ErrorIs(t, foreign.Check(t.Context(), root), os.ErrDeadlineExceeded)
	root.err = os.ErrPermission
	require.NoError(t, foreign.Check(t.Context(), root))
}
