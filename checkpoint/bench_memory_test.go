package checkpoint_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"math/big"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// A gibJob has two ranks on two hosts. Rank 0 holds 1 GiB in 64 tensors, and rank 1 holds only the copy.
type gibJob struct {
	b      *testing.B
	dir    string
	store  *memfs.Bucket
	data   []byte
	scope  *tensor.Scope
	savers [2]*checkpoint.Saver
}

func newGibJob(b *testing.B) *gibJob {
	j := &gibJob{b: b, dir: testenv.MemoryDir(b), store: memfs.NewBucket(), data: mem.Aligned(1 << 30), scope: &tensor.Scope{InPlace: true}}
	values := mem.Values[float32](j.data)
	for i := range values {
		values[i] = float32(i)
	}
	for i, piece := range slices.Collect(slices.Chunk(values, len(values)/64)) {
		size := int64(len(piece))
		require.NoError(b, j.scope.AddShard(fmt.Sprint("w", i), tensor.Of(piece, size), tensor.Shard{Whole: []int64{size}, Offset: []int64{0}}))
	}
	return j
}

func (j *gibJob) timeOnRanks(work func(rank int, parts []checkpoint.Part) error) time.Duration {
	parts := [2][]checkpoint.Part{{{Name: "model", State: j.scope}}}
	return timeTaken(func() {
		require.NoError(j.b, errors.Join(eachRank(2, func(rank int) error { return work(rank, parts[rank]) })...))
	})
}

func (j *gibJob) restart() {
	j.kill()
	id := uuid.NewString()
	j.timeOnRanks(func(rank int, _ []checkpoint.Part) (err error) {
		options := checkpoint.Options{MemoryDir: filepath.Join(j.dir, fmt.Sprint(rank)), MemoryCopies: 1, MemoryAddress: "127.0.0.1"}
		j.savers[rank], err = checkpoint.Open(j.b.Context(), j.store, rankOptions(options, id, rank, 2))
		return err
	})
}

func (j *gibJob) kill() {
	for _, saver := range j.savers {
		if saver != nil {
			saver.Abort()
			_ = saver.Close()
		}
	}
}

// save returns how long training waits, and how long it takes until the next save can begin.
func (j *gibJob) save() (stall, whole time.Duration) {
	began := time.Now()
	stall = j.timeOnRanks(func(rank int, parts []checkpoint.Part) error {
		_, err := j.savers[rank].SaveToMemory(j.b.Context(), checkpoint.SaveRequest{Status: trainstatus.Status{Step: 1}, Parts: parts})
		return err
	})
	for j.savers[0].Memory().IsBusy || j.savers[1].Memory().IsBusy {
		time.Sleep(time.Millisecond)
	}
	return stall, time.Since(began)
}

func (j *gibJob) load(source string) time.Duration {
	return j.timeOnRanks(func(rank int, parts []checkpoint.Part) error {
		info, err := j.savers[rank].LoadCheckpoint(j.b.Context(), parts...)
		if err == nil && rank == 0 && info.Source != source {
			err = fmt.Errorf("it was loaded from the %s", info.Source)
		}
		return err
	})
}

// timeBareTLS sends from to to over one connection on loopback.
func timeBareTLS(b *testing.B, to, from []byte) time.Duration {
	public, secret, err := ed25519.GenerateKey(nil)
	require.NoError(b, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, secret)
	require.NoError(b, err)
	config := &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: secret}}, InsecureSkipVerify: true}
	listener, err := tls.Listen("tcp", "127.0.0.1:0", config)
	require.NoError(b, err)
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = conn.Write(from) // or the read fails
			_ = conn.Close()
		}
	}()
	conn, err := tls.Dial("tcp", listener.Addr().String(), config)
	require.NoError(b, err)
	defer conn.Close()
	return timeTaken(func() {
		_, err = io.ReadFull(conn, to)
		require.NoError(b, err)
	})
}

// BenchmarkMemory reports the medians of its rounds, in milliseconds. Run it with -benchtime 5x.
//
// Loads are in place, into warm pages. One from a peer uses several TLS streams.
func BenchmarkMemory(b *testing.B) {
	j, spare := newGibJob(b), mem.Aligned(1<<30)
	defer j.kill()
	copy(spare, j.data)
	times := map[string][]time.Duration{}
	note := func(name string, took time.Duration) { times[name] = append(times[name], took) }
	for b.Loop() {
		note("memcpy", timeTaken(func() { copy(spare, j.data) }))
		note("memcpy-on-all-cores", timeTaken(func() { mem.Copy([]mem.Move{{To: spare, From: j.data}}) }))
		note("bare-TLS", timeBareTLS(b, spare, j.data))
		j.restart()
		j.save()
		j.save()
		stall, whole := j.save()
		note("save-stall", stall)
		note("save-and-copy", whole)
		j.restart()
		note("load-from-memory", j.load("memory"))
		require.NoError(b, os.RemoveAll(filepath.Join(j.dir, "0")))
		j.restart()
		note("load-from-peer", j.load("peer"))
	}
	for name, all := range times {
		slices.Sort(all)
		b.ReportMetric(float64(all[len(all)/2].Milliseconds()), name+"-ms")
	}
}
