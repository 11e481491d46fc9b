package main

import (
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
)

const (
	pixels  = 28 * 28
	classes = 10

	maxIDXBytes = 1 << 30
)

type example struct {
	image []byte
	label byte
}

type dataset []example

func (d dataset) pick(indexes []int) dataset {
	picked := make(dataset, len(indexes))
	for i, index := range indexes {
		picked[i] = d[index]
	}
	return picked
}

func loadData(dir string) (train, test dataset, err error) {
	if dir == "" {
		all := generate(5000)
		return all[:4000], all[4000:], nil
	}
	train, err = readSet(filepath.Join(dir, "train"))
	if err == nil {
		test, err = readSet(filepath.Join(dir, "t10k"))
	}
	return train, test, err
}

// generate makes noise in which each class brightens its own tenth of the pixels.
func generate(count int) dataset {
	rng := rand.New(rand.NewPCG(2, 0))
	set := make(dataset, count)
	for i := range set {
		set[i] = example{make([]byte, pixels), byte(rng.IntN(classes))}
		for j := range set[i].image {
			set[i].image[j] = byte(rng.IntN(64))
			if j%classes == int(set[i].label) {
				set[i].image[j] += 16
			}
		}
	}
	return set
}

func readSet(prefix string) (dataset, error) {
	images, err := readIDX(prefix+"-images-idx3-ubyte", 3)
	if err != nil {
		return nil, err
	}
	labels, err := readIDX(prefix+"-labels-idx1-ubyte", 1)
	if err != nil {
		return nil, err
	}
	if len(images) != len(labels)*pixels || len(labels) < batchSize {
		return nil, fmt.Errorf("%s: want at least %d images of 28x28, with one label each", prefix, batchSize)
	}
	set := make(dataset, len(labels))
	for i, label := range labels {
		if label >= classes {
			return nil, fmt.Errorf("%s: label %d is not below %d", prefix, label, classes)
		}
		set[i] = example{images[i*pixels:][:pixels], label}
	}
	return set, nil
}

// readIDX returns the bytes of the IDX file at name or name.gz, without its header.
func readIDX(name string, dimensions int) ([]byte, error) {
	if _, err := os.Stat(name); errors.Is(err, os.ErrNotExist) {
		name += ".gz"
	}
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var r io.Reader = file
	if strings.HasSuffix(name, ".gz") {
		r, err = gzip.NewReader(file)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	data, err := io.ReadAll(io.LimitReader(r, maxIDXBytes+1))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	header := 4 + 4*dimensions
	if len(data) < header || len(data) > maxIDXBytes || binary.BigEndian.Uint32(data) != 0x800+uint32(dimensions) {
		return nil, fmt.Errorf("%s is not an IDX file of bytes in %d dimensions, of up to 1 GiB", name, dimensions)
	}
	return data[header:], nil
}
