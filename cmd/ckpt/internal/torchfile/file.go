package torchfile

import (
	"bytes"
	"context"
	"errors"
	"io"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pickle"
)

const (
	zipMagic = "PK\x03\x04"
	// legacyMagic is the integer in the first pickle of the older format.
	legacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
)

// Contents is what a file or folder holds.
type Contents struct {
	// Value is a tree of package pystate, without the unknown objects.
	Value any
	// IsWeights means that Value is a module's state_dict.
	IsWeights bool
	Tensors   int
	// Unknown names each object that is not read, by its path and its class.
	Unknown []string

	// What it has taken of the limits on objects and text.
	objects, text int64
}

// Starts reports whether a file that starts with head looks like one of torch.save.
func Starts(head []byte) bool {
	return isLegacy(head) || bytes.HasPrefix(head, []byte(zipMagic)) && bytes.Contains(head, []byte("/"+pickleName))
}

func isLegacy(head []byte) bool {
	return pickle.Starts(head) && bytes.Contains(head[:min(len(head), 32)], []byte(legacyMagic))
}

// A Reader reads any number of inputs. Their tensors can be written until it is closed.
type Reader struct{ spill spill }

// Close frees the disk space of what was decompressed.
func (r *Reader) Close() error { return r.spill.close() }

// Read checks a whole file of torch.save, with the checksums that it has.
func (r *Reader) Read(ctx context.Context, file infile.File) (*Contents, error) {
	contents := &Contents{}
	err := r.parse(ctx, file, func(s *saved) {
		contents = s.convert(nil, expansionSlack)
	})
	return contents, err
}

// A saved is one object of torch.save. Its Reader takes the errors of whoever interprets it.
type saved struct {
	*pickle.Reader
	root any
	// pickleFile holds the pickle, and so the data of NumPy arrays.
	pickleFile infile.File
	storages   map[string]infile.File // by key
}

// parse calls interpret while the file is open.
func (r *Reader) parse(ctx context.Context, file infile.File, interpret func(*saved)) error {
	return file.Use(func(data io.ReaderAt) (err error) {
		head := make([]byte, min(file.Size, 32))
		if _, err := io.ReadFull(io.NewSectionReader(data, 0, file.Size), head); err != nil {
			return err
		}
		s, load := &saved{pickleFile: file, storages: map[string]infile.File{}}, (*saved).loadLegacy
		if bytes.HasPrefix(head, []byte(zipMagic)) {
			load, err = (*saved).loadOnly, r.openZip(ctx, s, file, data)
		} else if !isLegacy(head) {
			err = errors.New("it is not a file of torch.save")
		}
		if err != nil {
			return err
		}
		return s.pickleFile.Use(func(data io.ReaderAt) error {
			s.Reader = pickle.NewReader(infile.NewCursor(data, s.pickleFile.Size), fileLimits)
			if err := load(s); err != nil {
				return err
			}
			interpret(s)
			return s.Err
		})
	})
}

func (s *saved) loadOnly() (err error) {
	s.root, err = s.LoadOnly()
	return err
}

// loadLegacy reads five pickles, and then locates the storages that follow them.
func (s *saved) loadLegacy() (err error) {
	var pickles [5]any // the magic number, a version, facts of the system, the object, the keys of its storages
	for i := range pickles {
		if pickles[i], err = s.Load(); err != nil {
			return err
		}
	}
	s.root = pickles[3]
	if fieldsOf(s.Reader, pickles[2])["little_endian"] != true {
		s.Fail(errBigEndian)
	}
	elementSizes := map[string]int64{}
	for _, id := range s.Persistent {
		if storage, ok := s.describeStorage(id); ok && elementSizes[storage.key] == 0 {
			elementSizes[storage.key] = storage.elementSize
		}
	}
	for _, key := range itemsOf(s.Reader, pickles[4]) {
		name := s.String(key)
		if elementSizes[name] == 0 {
			s.Failf("the storage %.40q is of no known type", name)
		}
		data := s.Skip(min(s.Uint(8), uint64(s.Size)) * uint64(elementSizes[name]))
		s.storages[name] = s.pickleFile.Section(data.Offset, data.Size)
	}
	return s.Err
}

// fieldsOf returns the entries of a dict whose keys are text, or the attributes of an object.
func fieldsOf(r *pickle.Reader, value any) map[string]any {
	if object, ok := value.(*pickle.Object); ok {
		value = object.State
	}
	fields := map[string]any{}
	dict := pickle.As[*pickle.Dict](r, value)
	for i := 0; r.Err == nil && i < len(dict.Items); i += 2 {
		r.Spend(8)
		fields[r.String(dict.Items[i])] = dict.Items[i+1]
	}
	return fields
}

// itemsOf returns those of a list or a tuple.
func itemsOf(r *pickle.Reader, value any) []any {
	if list, ok := value.(*pickle.List); ok {
		return list.Items
	}
	return pickle.As[pickle.Tuple](r, value)
}
