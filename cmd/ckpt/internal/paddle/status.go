package paddle

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"strconv"

	"github.com/ckpt/ckpt/trainstatus"
)

const (
	// FleetParams is the combined LoDTensor file of a checkpoint directory.
	FleetParams = "_paddle_fleet_param__"

	maxStatusSize = 1 << 20
)

var (
	checkpointName = regexp.MustCompile(`^__paddle_checkpoint__\.(\d{1,18})(\..*)?$`)
	statusName     = regexp.MustCompile(`^(exe|range|fleet)_train_status$`)
)

// CheckpointNumber parses the name of a checkpoint directory. Paddle adds a
// suffix to the name of one that is not complete.
func CheckpointNumber(name string) (number int64, complete, ok bool) {
	match := checkpointName.FindStringSubmatch(name)
	if match == nil {
		return 0, false, false
	}
	number, err := strconv.ParseInt(match[1], 10, 64)
	return number, match[2] == "", err == nil
}

// IsStatusFile reports whether name is that of a train status.
func IsStatusFile(name string) bool { return statusName.MatchString(name) }

// ReadStatus converts a train status. Paddle numbers the last finished epoch
// from 0, so Epoch is one more. Each field that is set, epoch_no included, is
// also kept as a label that starts with "paddle.".
func ReadStatus(r io.Reader) (trainstatus.Status, error) {
	var status trainstatus.Status
	data, err := io.ReadAll(io.LimitReader(decodeText(r), maxStatusSize+1))
	if err != nil {
		return status, err
	}
	if len(data) > maxStatusSize {
		return status, errors.New("the train status is larger than the limit of 1 MiB")
	}
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(data, &fields); err != nil {
		return status, fmt.Errorf("the train status is not a JSON object: %w", err)
	}
	last, err := strconv.ParseInt(string(fields["epoch_no"]), 10, 64)
	if err != nil || last < -1 || last == math.MaxInt64 {
		return status, errors.New("the train status has no epoch_no that is a whole number from -1 up")
	}
	status.Epoch = last + 1
	status.Labels = map[string]string{}
	for name, value := range fields {
		label := new(string)
		if err := json.Unmarshal(value, &label); err != nil {
			label = new(string(value))
		}
		if label != nil {
			status.Labels["paddle."+name] = *label
		}
	}
	return status, status.Validate()
}
