package torchfile

import (
	"archive/zip"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
)

func sample(t testing.TB, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("testdata", filepath.Join(path...)))
	require.NoError(t, err)
	return string(data)
}

func inMemory(data string) infile.File {
	return infile.File{Name: "file", Size: int64(len(data)), Use: func(use func(io.ReaderAt) error) error { return use(strings.NewReader(data)) }}
}

func newReader(t *testing.T) *Reader {
	r := new(Reader)
	t.Cleanup(func() { require.NoError(t, r.Close()) })
	return r
}

func read(t *testing.T, file string) (*Contents, error) {
	return newReader(t).Read(t.Context(), inMemory(file))
}

func readDCP(t *testing.T, metadata, data string) (*Contents, error) {
	return newReader(t).ReadDCP(t.Context(), []string{".metadata"}, func(name string) (infile.File, error) {
		if name == ".metadata" {
			return inMemory(metadata), nil
		}
		return inMemory(data), nil
	})
}

// write returns the JSON of the value, and the shape and bytes of each tensor.
func write(t *testing.T, contents *Contents) (value string, tensors map[string]string) {
	t.Helper()
	state, isDict := contents.Value.(*pystate.Dict)
	if !isDict {
		state = &pystate.Dict{Entries: []pystate.Entry{{Key: "top", Value: contents.Value}}}
	}
	text, stored := pystate.Encode(state)
	var document struct{ State json.RawMessage }
	require.NoError(t, json.Unmarshal(text, &document))
	tensors = map[string]string{}
	for _, tensor := range stored {
		var data bytes.Buffer
		require.NoError(t, tensor.Write(t.Context(), &data))
		require.EqualValues(t, tensor.Size, data.Len())
		tensors[tensor.Name] = fmt.Sprintf("%v %.32x", tensor.Shape, data.Bytes())
	}
	require.Len(t, tensors, len(stored))
	return string(document.State), tensors
}

const sampleState = `{"model":{"w":{"$tensor":"model.w"},"turned":{"$tensor":"model.turned"}},"groups":[{"lr":1.0,"betas":{"$tuple":[0.5,2]}}]`

func TestReadsBothFormats(t *testing.T) {
	for _, name := range []string{"zip.pt", "older.pt"} {
		require.True(t, Starts([]byte(sample(t, name))))
		contents, err := read(t, sample(t, name))
		require.NoError(t, err)
		require.Equal(t, []string{"odd.4 is the class or function sys.exit"}, contents.Unknown)
		value, tensors := write(t, contents)
		require.Equal(t, sampleState+`,"tied":{"$tensor":"model.w"},`+
			`"odd":[{"$array":"odd.0"},{"$set":[1]},{"$deque":[{"$path":"a"}],"maxlen":2},{"a":{"$complex":"(0+1j)"}},null]}`, value)
		require.Equal(t, map[string]string{"model.w": "[2 3] a0a1a2a3a4a5", "model.turned": "[3 2] a0a3a1a4a2a5", "odd.0": "[1] 01"}, tensors)
	}
}

func TestReadsDCPFolders(t *testing.T) {
	for _, folder := range []string{"dcp", "dcp_zstd"} {
		metadata, data := sample(t, folder, ".metadata"), sample(t, folder, "__0_0.distcp")
		contents, err := readDCP(t, metadata, data)
		require.NoError(t, err)
		value, tensors := write(t, contents)
		require.Equal(t, sampleState+"}", value)
		require.Equal(t, map[string]string{"model.w": "[2 3] a0a1a2a3a4a5", "model.turned": "[3 2] a0a3a1a4a2a5"}, tensors)

		_, err = readDCP(t, metadata, data[:len(data)-1])
		require.ErrorIs(t, err, infile.ErrTruncated)
		_, err = readDCP(t, strings.ReplaceAll(metadata, "__0_0.distcp", "../_0.distcp"), data)
		require.ErrorContains(t, err, "outside the checkpoint's folder")
		_, err = readDCP(t, strings.ReplaceAll(metadata, "\x05uint8", "\x05int16"), data)
		require.ErrorContains(t, err, "the metadata says int16")
	}
}

func TestRefusesDamagedFiles(t *testing.T) {
	_, err := read(t, strings.Replace(sample(t, "zip.pt"), "\xa0\xa1\xa2", "\xa0\xa1\xa3", 1))
	require.ErrorContains(t, err, "checksum does not match")
	for _, name := range []string{"zip.pt", "older.pt"} {
		file := sample(t, name)
		for size := len(file) - 1; size >= 0; size -= 7 {
			_, err := read(t, file[:size])
			require.Error(t, err, "%s cut to %d bytes", name, size)
		}
	}
}

// archive has one storage, of the key 0 and 8 bytes, and any more names and their contents.
func archive(t *testing.T, pickled string, more ...string) string {
	var out bytes.Buffer
	w := zip.NewWriter(&out)
	entries := append([]string{pickleName, pickled, "data/0", "abcdefgh"}, more...)
	for i := 0; i < len(entries); i += 2 {
		entry, err := w.CreateHeader(&zip.FileHeader{Name: "archive/" + entries[i]})
		require.NoError(t, err)
		_, err = io.WriteString(entry, entries[i+1])
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return out.String()
}

func pickledTensor(key, offset, shape, strides string) string {
	return "ctorch._utils\n_rebuild_tensor\n((U\x07storagectorch\nByteStorage\nU\x01" + key + "U\x03cpuK\x08tQ" + offset + "(" + shape + "t(" + strides + "ttR"
}

func TestRefusesWhatPassesALimit(t *testing.T) {
	const huge, minusOne = "\x8a\x08\x00\x00\x00\x00\x00\x00\x00\x40", "J\xff\xff\xff\xff"
	for _, c := range [][2]string{
		{"outside its storage", pickledTensor("0", "K\x01", "K\x08", "K\x01")},
		{"outside its storage", pickledTensor("0", "K\x00", "K\x05", huge)},
		{"outside its storage", pickledTensor("0", "K\x01", "K\x02", minusOne)},
		{"outside its storage", pickledTensor("0", huge, "", "")},
		{`storage "1" is missing`, pickledTensor("1", "K\x00", "", "")},
		{"16 times the file", pickledTensor("0", "K\x00", "J\x00\x00\x00\x10", "K\x00")},
		{"contain themselves", "]q\x00h\x00a"},
		{"contain themselves", "}q\x00h\x00Ns"},
		{"limit of 2000000 objects", "N" + strings.Repeat("q\x00h\x00\x86", 30)},
		{"limit of 128 MiB", "(T\x00\x00\x01\x00" + strings.Repeat("x", 1<<16) + "q\x00" + strings.Repeat("h\x00", 3000) + "t"},
		{"the limit is 1024", "\x8b\xff\xff\xff\x7f"},
	} {
		_, err := read(t, archive(t, "\x80\x02"+c[1]+"."))
		require.ErrorContains(t, err, c[0])
	}
	_, err := read(t, archive(t, "\x80\x02N.", "byteorder", "big"))
	require.ErrorIs(t, err, errBigEndian)
	_, err = read(t, archive(t, "\x80\x02N.", "constants.pkl", ""))
	require.ErrorContains(t, err, "TorchScript")
}

// What is accepted must be written in full.
func FuzzFile(f *testing.F) {
	f.Add(sample(f, "zip.pt"))
	f.Add(sample(f, "older.pt"))
	f.Fuzz(func(t *testing.T, file string) {
		if contents, err := read(t, file); err == nil {
			write(t, contents)
		}
	})
}

// The checksums of an archive would keep FuzzFile from changing its pickle.
func FuzzPickleInArchive(f *testing.F) {
	f.Add("\x80\x02}U\x01w" + pickledTensor("0", "K\x01", "K\x02K\x03", "K\x01K\x02") + "s.")
	f.Add("\x80\x02}(U\x05state}K\x00}sU\x0cparam_groups]}U\x06params]K\x00asau.")
	f.Fuzz(func(t *testing.T, pickled string) {
		if contents, err := read(t, archive(t, pickled)); err == nil {
			write(t, contents)
		}
	})
}

func FuzzDCP(f *testing.F) {
	for _, folder := range []string{"dcp", "dcp_zstd"} {
		f.Add(sample(f, folder, ".metadata"), sample(f, folder, "__0_0.distcp"))
	}
	f.Fuzz(func(t *testing.T, metadata, data string) {
		if contents, err := readDCP(t, metadata, data); err == nil {
			write(t, contents)
		}
	})
}
