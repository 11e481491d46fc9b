package host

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

var smallSave = `{"op": "save"}{` + oneBlock(0, "[4]", "null") + `}`

// loadInGo reads the newest checkpoint as a Go program would.
func (c *client) loadInGo(size int64) []byte {
	var scope tensor.Scope
	var values struct{ N int }
	require.NoError(c.t, scope.Add("w", tensor.New(tensor.U8, size)))
	_, err := c.store.Load(c.t.Context(), checkpoint.Newest,
		checkpoint.Part{Name: "tensors", State: &scope}, checkpoint.Part{Name: "values", State: checkpoint.JSON(&values)})
	require.NoError(c.t, err)
	require.Equal(c.t, 1, values.N)
	return scope.Get("w").Bytes()
}

func TestABlockingSaveWritesOnlyWhatIsFilled(t *testing.T) {
	const size, piece = 4 << 20, 1 << 20
	c := startClient(t)
	c.mustCall(fmt.Sprintf(`{"op": "borrow"}{"size": %d}`, size))
	c.send(`{"op": "save"}{"filling": true, ` + oneBlock(0, fmt.Sprint([]int{size}), "null") + `}`)
	for at := int64(0); at < size; at += piece {
		time.Sleep(50 * time.Millisecond) // time for the host to run ahead
		c.write(at, bytes.Repeat([]byte{7}, piece))
		c.send(fmt.Sprintf(`{"op": "filled"}{"size": %d}`, at+piece))
	}
	c.send(`{"op": "filled"}{"done": true}`)
	require.Nil(t, c.receive().Failure)
	require.Equal(t, size, bytes.Count(c.loadInGo(size), []byte{7}))
}

func TestACopyThatIsNotDoneCommitsNothing(t *testing.T) {
	for _, background := range []bool{false, true} {
		c := startClient(t)
		c.mustCall(`{"op": "borrow"}{"size": 4}`)
		c.send(`{"op": "filled"}{"size": 4}`)
		c.send(fmt.Sprintf(`{"op": "save"}{"filling": true, "background": %t, %s}`, background, oneBlock(0, "[4]", "null")))
		if background {
			require.Nil(t, c.receive().Failure)
			c.send(`{"op": "wait"}{}`)
		}
		time.Sleep(50 * time.Millisecond) // time for the host to write all the bytes
		require.Contains(t, c.call(`{"op": "filled"}{"failure": {"message": "it changed"}}`).Failure.Message, "it changed")
		infos, err := c.store.List(t.Context())
		require.NoError(t, err)
		require.Empty(t, infos)
	}
}

func TestASaveThatWasHandedOverOutlivesTheSocket(t *testing.T) {
	c := startClient(t)
	c.mustCall(`{"op": "borrow"}{"size": 4}`)
	c.write(0, []byte("abcd"))
	c.send(`{"op": "save"}{"background": true, ` + oneBlock(0, "[4]", "null") + `}`)
	c.conn.Close()
	require.NoError(t, <-c.served)
	require.Equal(t, "abcd", string(c.loadInGo(4)))
}

var malformedBlocks = []string{
	oneBlock(-1, "[4]", "null"),
	oneBlock(2<<20-3, "[4]", "null"),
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
	``, `{`, `[]`, `null`, "\xff", `{"op": 1}`, `{"op": "wait"}`, `{"op": "wait"}{} {}`, `{"op": "dance"}{}`, `{"op": "wait"}{"extra": 1}`,
	`{"op": "open_reader"}{}`, `{"op": "attach"}{}`, `{"op": "next"}{}`, `{"op": "read"}{}`,
	`{"op": "borrow"}{"size": -1}`, `{"op": "borrow"}{"size": 9000000000000000000}`, `{"op": "load"}{"selector": "-1"}`,
	`{"op": "save"}{"status": {"metrics": {"loss": "low"}}}`,
	`{"op": "rollback"}{"selector": "soon"}`, `{"op": "watch"}{}`,
	`{"op": "save"}{"blocks": {"names": ["w", "w"], "positions": [0, 0], "form_indexes": [0, 0], "forms": [{"dtype": "U8"}]}}`,
}

func TestMalformedRequestsGetAnError(t *testing.T) {
	c := startClient(t)
	c.mustCall(`{"op": "borrow"}{"size": 4}`)
	c.mustCall(smallSave)
	for _, text := range malformedRequests {
		require.NotNil(t, c.call(text).Failure, text)
	}
	for _, blocks := range malformedBlocks {
		require.NotNil(t, c.call(`{"op": "save"}{`+blocks+`}`).Failure, blocks)
	}

	require.Contains(t, string(c.mustCall(`{"op": "load"}{}`).Result), `"stage"`)
	for _, text := range []string{`{`, smallSave, `{"op": "values"}{"rank": 1}`, `{"op": "compare"}{"pairs": [["w", "x"]]}`} {
		require.NotNil(t, c.call(text).Failure, text)
	}
	for _, blocks := range malformedBlocks {
		require.NotNil(t, c.call(`{"op": "read"}{`+blocks+`}`).Failure, blocks)
	}
	// The trainer's word must not get a sound checkpoint marked as damaged.
	require.Equal(t, "failed", c.call(`{"op": "next"}{"failure": {"kind": "corrupt"}}`).Failure.Kind)

	c.mustCall(smallSave)
	infos, err := c.store.List(t.Context())
	require.NoError(t, err)
	require.Len(t, infos, 2)
	require.NoError(t, infos[0].Problem)
}

func TestAnImpossibleLengthEndsTheHostWithAnError(t *testing.T) {
	c := startClient(t)
	_, err := c.conn.Write(bytes.Repeat([]byte{0xff}, 8))
	require.NoError(t, err)
	require.Contains(t, c.receive().Failure.Message, "exceeds the limit")
	require.Error(t, <-c.served)
}

// staysInTestFolder leaves out the requests that name other files, or ask for much memory.
func staysInTestFolder(text string) bool {
	var args struct {
		Folder json.RawMessage
		Size   int64
	}
	decoder := json.NewDecoder(bytes.NewReader([]byte(text)))
	_, _ = decoder.Decode(new(any)), decoder.Decode(&args) // as far as the host gets
	return args.Folder == nil && args.Size < 16<<20
}

// Whatever three requests come, the host ends in good order and the store stays sound.
func FuzzRequests(f *testing.F) {
	for _, text := range malformedRequests {
		f.Add(text, smallSave, `{"op": "wait"}{}`)
	}
	for _, blocks := range append(malformedBlocks, oneBlock(64, "[2]", `{"whole": [4], "offset": [1]}`)) {
		f.Add(`{"op": "load"}{}`, `{"op": "read"}{"size": 3000000, `+blocks+`}`, `{"op": "next"}{}`)
		f.Add(`{"op": "save"}{"filling": true, `+blocks+`}`, `{"op": "filled"}{"size": 2}`, `{"op": "deadline"}{"grace": 1e-9}`)
	}
	f.Add(`{"op": "load"}{}`, `{"op": "compare"}{"pairs": [["w", "w"]]}`, `{"op": "catalog"}{}`)
	f.Fuzz(func(t *testing.T, first, second, third string) {
		c := startClient(t)
		c.mustCall(`{"op": "borrow"}{"size": 4}`)
		c.mustCall(smallSave)
		go io.Copy(io.Discard, c.conn) //nolint:errcheck // it ends with the host
		for _, text := range []string{first, second, third} {
			if staysInTestFolder(text) {
				c.send(text)
			}
		}
		require.NoError(t, c.conn.CloseWrite())
		<-c.served
		damage, err := c.store.Verify(t.Context(), checkpoint.Newest)
		require.NoError(t, err)
		require.Empty(t, damage)
	})
}
