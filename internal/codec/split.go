package codec

import "encoding/binary"

// A splitter moves bytes between records and planes. Plane i holds byte i of
// every record.
type splitter struct {
	planes [maxWidth][]byte
	memory [blockSize]byte // backs planes
	halves [blockSize]byte // the even and odd bytes, on the way to four planes
}

// emptyPlanes returns room for the planes of size bytes of records.
func (s *splitter) emptyPlanes(size, width int) [][]byte {
	length := size / width
	for i := range width {
		s.planes[i] = s.memory[i*length:][:length]
	}
	return s.planes[:width]
}

// split returns the planes of records, valid until the next call.
func (s *splitter) split(records []byte, width int) [][]byte {
	planes := s.emptyPlanes(len(records), width)
	switch width {
	case 2:
		unzip(planes[0], planes[1], records)
	case 4:
		even, odd := s.halvesOf(len(records))
		unzip(even, odd, records)
		unzip(planes[0], planes[2], even)
		unzip(planes[1], planes[3], odd)
	default:
		for i, plane := range planes {
			for j := range plane {
				plane[j] = records[j*width+i]
			}
		}
	}
	return planes
}

// join undoes split.
func (s *splitter) join(records []byte, planes [][]byte) {
	switch width := len(planes); width {
	case 2:
		zip(records, planes[0], planes[1])
	case 4:
		even, odd := s.halvesOf(len(records))
		zip(even, planes[0], planes[2])
		zip(odd, planes[1], planes[3])
		zip(records, even, odd)
	default:
		for i, plane := range planes {
			for j, b := range plane {
				records[j*width+i] = b
			}
		}
	}
}

func (s *splitter) halvesOf(size int) (even, odd []byte) {
	return s.halves[:size/2], s.halves[size/2 : size]
}

const (
	evenBytes = 0x00ff00ff00ff00ff
	evenPairs = 0x0000ffff0000ffff
	lowHalf   = 0x00000000ffffffff
)

// unzip deals the bytes of src to even and odd in turn.
func unzip(even, odd, src []byte) {
	i := unzipVectors(even, odd[:len(even)], src[:2*len(even)])
	for ; i+8 <= len(even); i += 8 {
		group := src[2*i : 2*i+16 : 2*i+16]
		a, b := binary.LittleEndian.Uint64(group), binary.LittleEndian.Uint64(group[8:])
		a, b = exchange(a, b, 32, lowHalf)
		a, b = exchange(a, b, 16, evenPairs)
		a, b = exchange(a, b, 8, evenBytes)
		binary.LittleEndian.PutUint64(even[i:i+8:i+8], a)
		binary.LittleEndian.PutUint64(odd[i:i+8:i+8], b)
	}
	for ; i < len(even); i++ {
		even[i], odd[i] = src[2*i], src[2*i+1]
	}
}

// zip undoes unzip.
func zip(dst, even, odd []byte) {
	i := zipVectors(dst[:2*len(even)], even, odd[:len(even)])
	for ; i+8 <= len(even); i += 8 {
		a, b := binary.LittleEndian.Uint64(even[i:i+8:i+8]), binary.LittleEndian.Uint64(odd[i:i+8:i+8])
		a, b = exchange(a, b, 8, evenBytes)
		a, b = exchange(a, b, 16, evenPairs)
		a, b = exchange(a, b, 32, lowHalf)
		group := dst[2*i : 2*i+16 : 2*i+16]
		binary.LittleEndian.PutUint64(group, a)
		binary.LittleEndian.PutUint64(group[8:], b)
	}
	for ; i < len(even); i++ {
		dst[2*i], dst[2*i+1] = even[i], odd[i]
	}
}

// exchange treats a and b as fields of the given number of bits, and swaps each
// odd field of a with the even field of b before it. evens masks the even fields.
func exchange(a, b uint64, bits uint, evens uint64) (uint64, uint64) {
	differ := (a>>bits ^ b) & evens
	return a ^ differ<<bits, b ^ differ
}
