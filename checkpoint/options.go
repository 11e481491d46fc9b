package checkpoint

import (
	"cmp"
	"errors"
	"log/slog"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/memory"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/fs"
)

// Options configure a Saver. The zero value writes plain, full checkpoints from
// one process, and deletes none.
type Options struct {
	// Keep is applied after every save.
	Keep Policy
	// Ranks is for jobs of several processes.
	Ranks Ranks
	// AllowForeign lets Open make a new root of a folder that holds another program's checkpoints.
	//
	// Open looks for checkpoint-N, trainer_state.json, *.ckpt, *.distcp, _CHECKPOINT_METADATA,
	// global_stepN, *.keras, *.weights.h5, *.data-N-of-N, *.pt, *.pth, *.safetensors and
	// *.pdparams, and for a *.bin, *.tar, *.h5, *.pkl, *.npz or *.msgpack with a word such as
	// "model" in its name. It lists at most 16 folders, three levels deep, and passes over other
	// roots, "data", "datasets" and names that start with '.' or '_'. A refusal writes nothing,
	// and a root that has been opened before is never refused.
	AllowForeign bool

	// Compress stores files losslessly compressed, so that only this package can
	// read them.
	Compress bool
	// Incremental leaves out chunks that the previous checkpoint already holds. Such
	// files too can be read only by this package.
	Incremental bool
	// Deltas lets parts that track their changes, such as tables, write only those.
	Deltas bool
	// MaxChain is the most incremental or delta checkpoints between two full ones.
	// The default is 16. A chain also ends once it holds twice the bytes of a full one.
	MaxChain int

	// CacheDir, if set, is a local folder where each save becomes durable first,
	// to be uploaded in the background. An upload that fails is tried again until it
	// lands or a newer save takes its place. Open finishes uploads that a crash cut short.
	//
	// After a failed upload each save is a full one. With ranks, a save waits up to five seconds,
	// plus the time that it took, to hear that all have cached theirs. It fails if one could not.
	// If it hears nothing, it warns and returns nil.
	//
	// A load needs the store, except that a lone writer loads its own waiting saves from the
	// cache. Ranks upload theirs first, or fail. Ranks with the same CacheDir fetch equal ranges
	// once. One goes to the store itself if the copy is damaged, the disk is full, or it has
	// waited a tenth of Ranks.Timeout for another. Store.Load and Store.LoadTogether share
	// nothing. After a crash, the next Open frees what was fetched.
	//
	// If CacheDir is a file, Open, saves and loads fail, and nothing changes.
	CacheDir string
	// CacheSize is how many checkpoints the cache keeps, besides one being written.
	// A save waits while so many are still uploading, unless the store is down or the job is stopping.
	// The default is 2.
	//
	// In an outage a lone writer's newer saves replace its older ones. Ranks cannot
	// then agree on which to drop, so each keeps up to four times CacheSize, and
	// further saves fail.
	CacheSize int

	// MemoryDir, if set, is a folder in a tmpfs, such as /dev/shm/ckpt, for [Saver.SaveToMemory]. It needs room
	// for two saves of each share that it holds.
	MemoryDir string
	// MemoryCopies is how many other hosts get a copy of each rank's share. With any, each rank listens
	// on a free port of MemoryAddress, which by default is the address of the host's name, and ranks agree over those links.
	MemoryCopies  int
	MemoryAddress string
	// LeaveMemory is for a writer without a MemoryDir that only prepares for one that has. Any other gives up the saves to memory.
	LeaveMemory bool

	// Logger, Progress and Events are as in Store.
	Logger   *slog.Logger
	Progress func(Progress)
	Events   func(Event)

	// tiers replaces the usual kinds of tier.
	tiers []tier.Kind
	// memory may replace the network and the disk of the saves to memory.
	memory memory.Options
}

// Ranks places a process among those that save together. The zero value is a lone
// process. Package role reads these values from a launcher's environment.
//
// With several ranks, Open and every save and load are collective: all ranks make
// the same calls in the same order. They meet in the store and need no other link.
//
// A wait that times out names the missing ranks. A waiting rank polls the store, slowing to
// once a second, or less often above 2,500 ranks.
type Ranks struct {
	Rank, WorldSize int
	// Launch is the same on all ranks, and must be new for every Open.
	Launch string
	// Timeout bounds each wait for the other ranks, which includes the time they
	// take to write or read. The default is 10 minutes.
	Timeout time.Duration
}

// group returns the ranks as they meet in the store.
func (r Ranks) group(store Store) collective.Group {
	return collective.Group{
		Rank: r.Rank, WorldSize: cmp.Or(r.WorldSize, 1), Launch: r.Launch, Timeout: cmp.Or(r.Timeout, 10*time.Minute),
		Transport: collective.Store{Tree: atomicfs.Tree{FS: store.FS}}, ReadRate: fs.ReadRate(store.FS), Logger: store.logger(),
	}
}

func (o Options) withDefaults() Options {
	o.MaxChain = cmp.Or(o.MaxChain, 16)
	o.CacheSize = cmp.Or(o.CacheSize, 2)
	o.memory.Dir, o.memory.Copies, o.memory.Address = o.MemoryDir, o.MemoryCopies, o.MemoryAddress
	return o
}

func (o Options) validate() error {
	if o.MaxChain < 0 || o.CacheSize < 0 {
		return errors.New("MaxChain and CacheSize must not be negative")
	}
	return o.Keep.Validate()
}
