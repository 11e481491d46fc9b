package paddle

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pickle"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// summarize gives each tensor's dtype, shape and bytes, by name.
func summarize(t *testing.T, file []byte, tensors []infile.Tensor) map[string]string {
	t.Helper()
	summary := map[string]string{}
	for _, tensor := range tensors {
		var data bytes.Buffer
		require.NoError(t, tensor.Copy(&data, bytes.NewReader(file)))
		require.EqualValues(t, tensor.Size(), data.Len())
		shape := strings.ReplaceAll(fmt.Sprint(tensor.Shape), " ", ", ")
		summary[tensor.Name] = fmt.Sprintf("%s %s %x", tensor.DType, shape, data.Bytes())
	}
	return summary
}

func readPickle(file string) (*StateDict, error) {
	return ReadStateDict(strings.NewReader(file), int64(len(file)))
}

func readFile(t testing.TB, path ...string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return data
}

func checkPickles(t *testing.T, dir string) {
	var expected map[string]string
	require.NoError(t, json.Unmarshal(readFile(t, dir, "expected.json"), &expected))
	for protocol := 2; protocol <= 4; protocol++ {
		file := readFile(t, dir, fmt.Sprintf("protocol%d.pdparams", protocol))
		require.True(t, pickle.Starts(file))
		dict, err := readPickle(string(file))
		require.NoError(t, err, "protocol %d", protocol)
		require.Equal(t, expected, summarize(t, file, dict.Tensors), "protocol %d", protocol)

		values, err := json.Marshal(dict.Values)
		require.NoError(t, err)
		require.Equal(t, `{"LR_Scheduler.last_epoch":70000,"LR_Scheduler.last_lr":0.25,`+
			`"StructuredToParameterName@@.tied":"linear_0.w_0","misc.0":null,"misc.1":true,"misc.2":-1099511627776,`+
			`"misc.3":1180591620717411303424,"misc.4":-1180591620717411303424,"misc.5":"+Inf"}`, string(values))
	}
}

func TestReadsStoredPickles(t *testing.T) { checkPickles(t, "testdata") }

func TestReadsFreshPickles(t *testing.T) {
	dir := t.TempDir()
	out, err := exec.Command(testenv.Need(t, "CKPT_TEST_PYTHON"), "testdata/make_pickles.py", dir).CombinedOutput()
	require.NoError(t, err, "%s", out)
	checkPickles(t, dir)
}

// array pickles an array as Python 2 does, with strings for bytes.
func array(shape, dtype, order, data string) string {
	return "cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R" +
		"(K\x01(" + shape + "tcnumpy\ndtype\nU\x02" + dtype + "K\x00K\x01\x87R(K\x03U\x01" + order + "tb\x89" + data + "tb"
}

func TestReadsPython2Pickle(t *testing.T) {
	file := "\x80\x02}U\x01w" + array("K\x01", "f4", "<", "U\x04\x00\x00\x80\x3f") + "s."
	dict, err := readPickle(file)
	require.NoError(t, err)
	require.Equal(t, map[string]string{"w": "F32 [1] 0000803f"}, summarize(t, []byte(file), dict.Tensors))
}

func TestReadNamesSortsThem(t *testing.T) {
	file := "\x80\x02}(U\x06fc.w_0}U\x06fc.b_0}u."
	names, err := ReadNames(strings.NewReader(file), int64(len(file)))
	require.NoError(t, err)
	require.Equal(t, []string{"fc.b_0", "fc.w_0"}, names)
}

func TestRefusesBadPickles(t *testing.T) {
	const huge = "\x8a\x08\x00\x00\x00\x00\x00\x00\x00\x40"
	kilobyte := "T\x00\x04\x00\x00" + strings.Repeat("x", 1024)
	for want, body := range map[string]string{
		`refusing to load "posix.system"`:  "cposix\nsystem\nU\x04true\x85R.",
		`refusing to load "builtins.exec"`: "\x8c\x08builtins\x8c\x04exec\x93.",
		`refusing to evaluate "1+1"`:       "c__builtin__\neval\nU\x031+1}\x86R.",
		"a builtins.bytes, which cannot":   "c__builtin__\nbytes\n" + huge + "\x85R.",
		"unsupported NumPy dtype":          array("K\x01", "O8", "|", "]") + ".",
		"only little-endian":               array("K\x01", "f4", ">", "U\x04abcd") + ".",
		"needs 8 bytes and has 4":          array("K\x02", "f4", "<", "U\x04abcd") + ".",
		"impossible tensor shape":          array(huge+huge, "f4", "<", "U\x00") + ".",
		"array data is damaged":            "c_codecs\nencode\nX\x03\x00\x00\x00€U\x06latin1\x86R.",
		"bytes are declared":               "\x8e\xff\xff\xff\xff\xff\xff\xff\x7f.",
		"contain themselves":               "]q\x00h\x00a.",
		"limit of 500000 objects":          ")" + strings.Repeat("q\x00h\x00\x86", 30) + ".",
		"limit of 64 MiB":                  "(" + kilobyte + "q\x00" + strings.Repeat("h\x00", 70000) + "t.",
		"limit of 16 times the file":       "(" + array("M\x00\x01", "f4", "<", kilobyte) + "q\x00" + strings.Repeat("h\x00", 99) + "t.",
		"limit of 4000000 instructions":    strings.Repeat("(", limits.Instructions) + ".",
		`two values are named "a.b"`:       "}(U\x03a.bNU\x01a}U\x01bNsu.",
		"bytes follow its end":             "N.N.",
		"lacks its operands":               "R.",
	} {
		_, err := readPickle("\x80\x02" + body)
		require.ErrorContains(t, err, want)
	}
	_, err := readPickle("\x80\x06N.")
	require.ErrorContains(t, err, "protocol 2 to 5")
}

func TestRefusesTruncatedPickles(t *testing.T) {
	file := string(readFile(t, "testdata", "protocol4.pdparams"))
	for size := 2; size < len(file); size += 13 {
		_, err := readPickle(file[:size])
		require.ErrorIs(t, err, infile.ErrTruncated, "cut to %d bytes", size)
	}
}

func FuzzReadStateDict(f *testing.F) {
	for protocol := 2; protocol <= 4; protocol++ {
		f.Add(readFile(f, "testdata", fmt.Sprintf("protocol%d.pdparams", protocol)))
	}
	f.Add([]byte("\x80\x02" + array("K\x01", "f4", "<", "U\x04abcd") + "."))
	f.Fuzz(func(t *testing.T, file []byte) {
		_, _ = ReadNames(bytes.NewReader(file), int64(len(file)))
		dict, err := readPickle(string(file))
		if err != nil {
			return
		}
		summarize(t, file, dict.Tensors)
		require.NoError(t, json.NewEncoder(io.Discard).Encode(dict.Values))
	})
}
