package ps_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math/bits"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps"
)

func digest(t *testing.T, tables ...*ps.SparseTable) string {
	hash := xxh3.New()
	for _, table := range tables {
		require.NoError(t, table.Scan(func(key uint64, row []float32) error {
			_, _ = hash.Write(binary.LittleEndian.AppendUint64(nil, key))
			return binary.Write(hash, binary.LittleEndian, row)
		}))
	}
	return fmt.Sprintf("%016x", hash.Sum64())
}

// These digests hold on every processor, including those that fuse multiply and add.
func TestTrainingGivesTheSameBitsEverywhere(t *testing.T) {
	got := map[string]string{}
	for _, kind := range ruleKinds {
		config := withRule(kind)
		config.DecayRate, config.DeleteThreshold = 0.98, 0.15
		table := newServers(t, config, 1)
		for round := range 20 {
			table.train(t, round, firstKeys(200)...)
			table[0].Shrink()
		}
		got["sparse "+string(kind)] = digest(t, table...)
	}
	for _, optimizer := range []ps.Optimizer{ps.SGD, ps.Adam, ps.AdamD2Sum, ps.Summary} {
		table := newDense(t, ps.DenseConfig{Size: 200, Optimizer: optimizer, Initializer: ps.Uniform(1, -0.3, 0.7), LearningRate: 0.03})
		for round := range 20 {
			require.NoError(t, table.Push(0, series(200, func(i int) float32 { return float32(i*round%23-11) / 7 })))
		}
		state, err := binary.Append(nil, binary.LittleEndian, table.State())
		require.NoError(t, err)
		got["dense "+string(optimizer)] = fmt.Sprintf("%016x", xxh3.Hash(state))
	}
	require.Equal(t, map[string]string{
		"dense adam":         "1d5cc590a1e3f856",
		"dense adam_d2sum":   "b49894d31858062a",
		"dense sgd":          "03aa976e6d81426d",
		"dense summary":      "706a2e06bc77a331",
		"sparse adagrad":     "31b748fd68ab00a4",
		"sparse adam":        "587bf955e6ddad6d",
		"sparse naive":       "49cbc6e08e8d32cb",
		"sparse std_adagrad": "f52d6bce64550eb6",
	}, got)
}

// This reader follows docs/reference/format.md and shares no code with the package.
func TestStoredFormatIsAsDocumented(t *testing.T) {
	table, r := newServers(t, ps.SparseConfig{Dim: 2}, 3), newRoot(t)
	table.train(t, 0, firstKeys(300)...)
	r.save(t, partsOf(table...))
	table.remove(t, firstKeys(50)...)
	table.train(t, 1, firstKeys(60)[40:]...)

	segmentOf := func(x uint64) int {
		x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
		x = (x ^ x>>27) * 0x94d049bb133111eb
		segment, _ := bits.Mul64(x^x>>31, 64*3)
		return int(segment)
	}
	rows := map[uint64][]uint32{}
	for _, delta := range r.save(t, partsOf(table...)).Shares {
		for _, share := range []*checkpoint.Share{delta.Base, delta} {
			var meta struct {
				Version, Server, Servers, Files int
				RowWidth                        int `json:"row_width"`
				Records, Deleted                []int
			}
			require.NoError(t, json.Unmarshal(share.Meta, &meta))
			require.Equal(t, []int{1, 3, 1, 11}, []int{meta.Version, meta.Servers, meta.Files, meta.RowWidth})
			files := map[string]*bytes.Reader{}
			for _, file := range share.Files {
				data, err := file.ReadAll(ctx)
				require.NoError(t, err)
				files[file.Name()] = bytes.NewReader(data)
			}
			eachKey := func(file string, counts []int, fn func(key uint64)) {
				for segment, count := range counts {
					for range count {
						var key uint64
						require.NoError(t, binary.Read(files[file], binary.LittleEndian, &key))
						require.Equal(t, 64*meta.Server+segment, segmentOf(key))
						fn(key)
					}
				}
			}
			eachKey("deleted", meta.Deleted, func(key uint64) { delete(rows, key) })
			eachKey("rows-00", meta.Records, func(key uint64) {
				rows[key] = make([]uint32, meta.RowWidth)
				require.NoError(t, binary.Read(files["rows-00"], binary.LittleEndian, rows[key]))
			})
		}
	}
	require.Len(t, rows, 260)
	for _, want := range scan(t, table...) {
		require.Equal(t, want.Bits, rows[want.Key])
	}
}
