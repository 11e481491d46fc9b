package wire

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/ckpt/ckpt/checkpoint"
)

// CommitFolder is the client's side of `ckpt done`: it attaches to the `ckpt run` at the other
// end of conn, and saves a folder.
func CommitFolder(conn io.ReadWriter, folder SaveFolder) (saved Saved, err error) {
	var greeting [1]byte
	if _, err := io.ReadFull(conn, greeting[:]); err != nil {
		return saved, fmt.Errorf("reach ckpt run: %w", err)
	}
	if greeting[0] != version {
		return saved, errors.New("ckpt run is of another release; call the program that $CKPT_BIN names")
	}
	if err := call(conn, "attach", Attach{}, new(Attached)); err != nil {
		return saved, err
	}
	err = call(conn, "save_folder", folder, &saved)
	return saved, err
}

func call(conn io.ReadWriter, op string, args, result any) error {
	if err := writeFrame(conn, nil, head{ID: 1, Op: op}, args); err != nil {
		return fmt.Errorf("reach ckpt run: %w", err)
	}
	r := reply{Result: result}
	for r.ID == 0 {
		text, _, err := readFrame(conn)
		if err != nil {
			return fmt.Errorf("ckpt run went away, so the folder may or may not be committed: %w", err)
		}
		if err := json.Unmarshal(text, &r); err != nil {
			return err
		}
	}
	if r.Failure != nil && r.Failure.Kind == "fenced" {
		return fencedError{r.Failure}
	}
	return r.Failure.Err()
}

type fencedError struct{ error }

func (fencedError) Is(target error) bool { return target == checkpoint.ErrFenced }
