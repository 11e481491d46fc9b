// Everystore uses only the first release's API. "write" makes every kind of store below the path
// or URL that follows, and "read" prints what it finds there. The cache is in the working directory.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/trainstatus"
)

var (
	ctx       = context.Background()
	isWriting = os.Args[1] == "write"
)

func main() {
	folder("folder", open("folder"))
	job()
	cacheInMidPass()
	savesOnlyInTheLocalCache()
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func open(name string) fs.FS {
	fsys, _, err := fsurl.Open(ctx, must(url.Parse(os.Args[2])).JoinPath(name).String())
	return must(fsys, err)
}

func printRows(name string, table *ps.SparseTable) {
	check(table.Scan(func(key uint64, row []float32) error {
		_, err := fmt.Println(name, key, row)
		return err
	}))
}

func folder(name string, root fs.FS) {
	dir := must(os.MkdirTemp(".", "files")) + "/d"
	part := checkpoint.Part{Name: "files", State: checkpoint.Dir{Path: dir}}
	saver := must(checkpoint.Open(ctx, root, checkpoint.Options{Incremental: true, Compress: true}))
	defer saver.Close()
	if !isWriting {
		info := must(saver.LoadCheckpoint(ctx, part))
		fmt.Println(name, info.Number, string(must(os.ReadFile(dir+"/é %.sh"))), must(os.Stat(dir+"/é %.sh")).Mode()&0o100, must(os.Stat(dir+"/empty")).IsDir())
		return
	}
	check(os.MkdirAll(dir+"/empty", 0o777))
	check(os.WriteFile(dir+"/é %.sh", []byte("kept"), 0o777))
	for step := range int64(2) {
		must(saver.SaveCheckpoint(ctx, trainstatus.Status{Step: step}, part))
	}
}

func job() {
	users := ps.SparseConfig{Dim: 1}
	s := must(server.Open(ctx, open("job"), server.Options{
		Sparse: map[string]ps.SparseConfig{"users": users, "geo": {Dim: 1, Mode: ps.Geo, Trainers: 1}}, Dense: map[string]ps.DenseConfig{"w": {Size: 2}},
		Exports: open("exports"), Checkpoints: checkpoint.Options{Deltas: true},
	}))
	defer s.Close()
	c := must(client.InProcess(ctx, s, client.Options{}))
	defer c.Close()
	last := must(c.Load(ctx))
	table, geo, dense := must(c.Sparse("users")), must(c.Sparse("geo")), must(c.Dense("w"))
	if isWriting {
		for i, kind := range []ps.ExportKind{ps.BaseExport, ps.DeltaExport} {
			check(table.Push(ctx, []uint64{7, uint64(i)}, []float32{1, 1, 1, 2, 3, 1, 1, 0, 4, 5}))
			check(errors.Join(geo.Push(ctx, []uint64{9}, []float32{2}), dense.Push(ctx, []float32{1, 2}), table.SetDay(ctx, 20000+i)))
			must(table.Export(ctx, kind))
			must(c.Save(ctx, trainstatus.Status{Step: int64(10 + i), Position: 5}))
		}
		return
	}
	rows, weights := make([]float32, 3*users.Layout().RowWidth), make([]float32, 2)
	check(errors.Join(table.SetDay(ctx, 20003), table.Fetch(ctx, []uint64{0, 1, 7}, rows), dense.Pull(ctx, weights)))
	keys, values, err := geo.PullGeo(ctx)
	fmt.Println("job", last.Number, last.Status.Step, last.Status.Position, rows, weights, keys, values, err)

	served := must(ps.NewSparseTable(users, ps.Place{}))
	for number := range int64(2) {
		must(checkpoint.Store{FS: open("exports")}.Load(ctx, number+1, checkpoint.Part{Name: "users", State: served}))
		printRows("export", served)
	}
}

func cacheInMidPass() {
	table := must(ps.NewSparseTable(ps.SparseConfig{Dim: 1}, ps.Place{}))
	cache := must(gpu.New(gpu.Local(table), gpu.Options{}))
	parts := []checkpoint.Part{{Name: "table", State: table}, {Name: "cache", State: cache}}
	saver := must(checkpoint.Open(ctx, open("pass"), checkpoint.Options{Deltas: true}))
	defer saver.Close()
	if !isWriting {
		must(saver.LoadCheckpoint(ctx, parts...))
		check(cache.EndPass(ctx))
		printRows("pass", table)
		return
	}
	check(errors.Join(cache.QueuePass(ctx, []uint64{1, 2, 3}), cache.BeginPass(ctx)))
	for key := range uint64(2) {
		check(cache.PushSparseGrad([][]uint64{{key + 1}}, [][]float32{{1, 1, 0.5, 0.5}}, 1))
		must(saver.SaveCheckpoint(ctx, trainstatus.Status{}, parts...))
	}
}

// A stallingFS takes no more files once it has stalled.
type stallingFS struct{ fs.FS }

var isStalled atomic.Bool

func (s stallingFS) Create(ctx context.Context, name string, size int64, write func(io.Writer) error) error {
	if isStalled.Load() {
		time.Sleep(time.Hour)
	}
	return s.FS.Create(ctx, name, size, write)
}

type stallingDirFS struct{ fs.DirFS }

func (s stallingDirFS) Create(ctx context.Context, name string, size int64, write func(io.Writer) error) error {
	return stallingFS{s.DirFS}.Create(ctx, name, size, write)
}

func stalling(root fs.FS) fs.FS {
	if withRename, ok := root.(fs.DirFS); ok {
		return stallingDirFS{withRename}
	}
	return stallingFS{root}
}

// savesOnlyInTheLocalCache ends the writer with an upload outstanding, so it comes last.
func savesOnlyInTheLocalCache() {
	var word string
	root, part := open("remote"), checkpoint.Part{Name: "word", State: checkpoint.JSON(&word)}
	if isWriting {
		root = stalling(root)
	}
	saver := must(checkpoint.Open(ctx, root, checkpoint.Options{CacheDir: "cache"}))
	if !isWriting {
		info := must(saver.LoadCheckpoint(ctx, part))
		check(saver.Close())
		fmt.Println("cache", info.Status.Step, word, must(checkpoint.Store{FS: root}.Load(ctx, checkpoint.Newest, part)).Status.Step)
		return
	}
	word = "uploaded"
	must(saver.SaveCheckpoint(ctx, trainstatus.Status{Step: 1}, part))
	check(saver.Flush(ctx))
	isStalled.Store(true)
	word = "cached"
	must(saver.SaveCheckpoint(ctx, trainstatus.Status{Step: 2}, part))
}
