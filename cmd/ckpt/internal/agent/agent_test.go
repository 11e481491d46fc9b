package agent

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/tensor"
)

var smallSave = `{"op": "save", ` + oneBlock(0, "[4]", "null") + `}`

// loadInGo reads the newest checkpoint as a Go program would.
func (tr *trainer) loadInGo(size int64) []byte {
	var scope tensor.Scope
	var values struct{ N int }
	require.NoError(tr.t, scope.Add("w", tensor.New(tensor.U8, size)))
	_, err := tr.store.Load(tr.t.Context(), checkpoint.Newest,
		checkpoint.Part{Name: "tensors", State: &scope}, checkpoint.Part{Name: "values", State: checkpoint.JSON(&values)})
	require.NoError(tr.t, err)
	require.Equal(tr.t, 1, values.N)
	return scope.Get("w").Bytes()
}

func TestABlockingSaveWritesOnlyWhatIsFilled(t *testing.T) {
	const size, piece = 4 << 20, 1 << 20
	tr := startTrainer(t)
	tr.mustCall(fmt.Sprintf(`{"op": "memory", "size": %d}`, size))
	tr.send(`{"op": "save", "filling": true, ` + oneBlock(0, fmt.Sprint([]int{size}), "null") + `}`)
	for at := int64(0); at < size; at += piece {
		time.Sleep(50 * time.Millisecond) // time for the agent to run ahead
		tr.write(at, bytes.Repeat([]byte{7}, piece))
		tr.send(fmt.Sprintf(`{"op": "filled", "size": %d}`, at+piece))
	}
	require.Nil(t, tr.receive().Failure)
	require.Equal(t, size, bytes.Count(tr.loadInGo(size), []byte{7}))
}

func TestAFailedCopyCommitsNothing(t *testing.T) {
	tr := startTrainer(t)
	tr.mustCall(`{"op": "memory", "size": 4}`)
	tr.send(`{"op": "save", "filling": true, ` + oneBlock(0, "[4]", "null") + `}`)
	require.Contains(t, tr.call(`{"op": "filled", "failure": {"message": "out of memory"}}`).Failure.Message, "out of memory")
	infos, err := tr.store.List(t.Context())
	require.NoError(t, err)
	require.Empty(t, infos)
}

func TestASaveThatWasHandedOverOutlivesTheSocket(t *testing.T) {
	tr := startTrainer(t)
	tr.mustCall(`{"op": "memory", "size": 4}`)
	tr.write(0, []byte("abcd"))
	tr.send(`{"op": "save", "background": true, ` + oneBlock(0, "[4]", "null") + `}`)
	tr.conn.Close()
	require.NoError(t, <-tr.served)
	require.Equal(t, "abcd", string(tr.loadInGo(4)))
}

var malformedBlocks = []string{
	oneBlock(-1, "[4]", "null"),
	oneBlock(hugePageSize-3, "[4]", "null"),
	oneBlock(math.MaxInt64, "[4]", "null"),
	oneBlock(0, "[-4]", "null"),
	oneBlock(0, "[4611686018427387904, 4]", "null"),
	oneBlock(0, "[4]", `{"whole": [4], "offset": [1]}`),
	oneBlock(0, "[4]", `{"whole": [4], "offset": [0, 0]}`),
	oneBlock(0, "[2]", `{"whole": [4]}`),
	`"blocks": {"names": ["w"]}`,
	`"blocks": {"names": ["w"], "positions": [0], "form_indexes": [1], "forms": [{"dtype": "U8"}]}`,
	`"blocks": {"names": ["w"], "positions": [0], "form_indexes": [0], "forms": [{"dtype": "F33"}]}`,
	`"blocks": 7`,
}

var malformedRequests = []string{
	``, `{`, `[]`, `null`, "\xff", `{"op": 1}`, `{"op": "wait"} {}`, `{"op": "dance"}`, `{"op": "wait", "extra": 1}`,
	`{"op": "open", "open": {"root": ""}}`, `{"op": "next"}`, `{"op": "read"}`,
	`{"op": "memory", "size": -1}`, `{"op": "memory", "size": 9000000000000000000}`, `{"op": "load", "selector": "-1"}`,
	`{"op": "save", "status": {"metrics": {"loss": "low"}}}`, `{"op": "save", "filling": true, "background": true}`,
	`{"op": "rollback", "selector": "soon"}`, `{"op": "watch"}`,
	`{"op": "save", "blocks": {"names": ["w", "w"], "positions": [0, 0], "form_indexes": [0, 0], "forms": [{"dtype": "U8"}]}}`,
}

func TestMalformedRequestsGetAnError(t *testing.T) {
	tr := startTrainer(t)
	tr.mustCall(`{"op": "memory", "size": 4}`)
	tr.mustCall(smallSave)
	for _, text := range malformedRequests {
		require.NotNil(t, tr.call(text).Failure, text)
	}
	for _, blocks := range malformedBlocks {
		require.NotNil(t, tr.call(`{"op": "save", `+blocks+`}`).Failure, blocks)
	}

	require.Equal(t, phaseStage, tr.mustCall(`{"op": "load"}`).Phase)
	for _, text := range []string{`{`, smallSave, `{"op": "values", "rank": 1}`, `{"op": "compare", "pairs": [["w", "x"]]}`} {
		require.NotNil(t, tr.call(text).Failure, text)
	}
	for _, blocks := range malformedBlocks {
		require.NotNil(t, tr.call(`{"op": "read", `+blocks+`}`).Failure, blocks)
	}
	// The trainer's word must not get a sound checkpoint marked as damaged.
	require.Equal(t, "failed", tr.call(`{"op": "next", "failure": {"kind": "corrupt"}}`).Failure.Kind)

	tr.mustCall(smallSave)
	infos, err := tr.store.List(t.Context())
	require.NoError(t, err)
	require.Len(t, infos, 2)
	require.NoError(t, infos[0].Problem)
}

func TestAnImpossibleLengthEndsTheAgentWithAnError(t *testing.T) {
	tr := startTrainer(t)
	_, err := tr.conn.Write(bytes.Repeat([]byte{0xff}, frameHeaderSize))
	require.NoError(t, err)
	require.Contains(t, tr.receive().Failure.Message, "exceeds the limit")
	require.Error(t, <-tr.served)
}

// staysInTestFolder leaves out the requests that name other files, or ask for much memory.
func staysInTestFolder(text string) bool {
	var r request
	_ = json.NewDecoder(bytes.NewReader([]byte(text))).Decode(&r) // as far as the agent gets
	return r.Folder == "" && r.Size < 16<<20
}

// Whatever three requests come, the agent ends in good order and the store stays sound.
func FuzzRequests(f *testing.F) {
	for _, text := range malformedRequests {
		f.Add(text, smallSave, `{"op": "wait"}`)
	}
	for _, blocks := range append(malformedBlocks, oneBlock(64, "[2]", `{"whole": [4], "offset": [1]}`)) {
		f.Add(`{"op": "load"}`, `{"op": "read", "size": 3000000, `+blocks+`}`, `{"op": "next"}`)
		f.Add(`{"op": "save", "filling": true, `+blocks+`}`, `{"op": "filled", "size": 2}`, `{"op": "deadline", "grace": 1e-9}`)
	}
	f.Add(`{"op": "load"}`, `{"op": "compare", "pairs": [["w", "w"]]}`, `{"op": "catalog"}`)
	f.Fuzz(func(t *testing.T, first, second, third string) {
		tr := startTrainer(t)
		tr.mustCall(`{"op": "memory", "size": 4}`)
		tr.mustCall(smallSave)
		go io.Copy(io.Discard, tr.conn) //nolint:errcheck // it ends with the agent
		for _, text := range []string{first, second, third} {
			if staysInTestFolder(text) {
				tr.send(text)
			}
		}
		require.NoError(t, tr.conn.CloseWrite())
		<-tr.served
		damage, err := tr.store.Verify(t.Context(), checkpoint.Newest)
		require.NoError(t, err)
		require.Empty(t, damage)
	})
}

func FuzzFrames(f *testing.F) {
	f.Add(frame(smallSave, "{}"))
	f.Add([]byte{0, 0, 0, 0x40, 0, 0, 0, 0, '{'})
	f.Fuzz(func(t *testing.T, stream []byte) {
		r, err := readRequest(bytes.NewReader(stream))
		require.NotEqual(t, r == nil, err == nil)
	})
}
