package main

import (
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/convert"
)

func (a *app) lookupCommand() *cobra.Command {
	var selector checkpoint.Selector
	var part string
	cmd := &cobra.Command{
		Use:   "lookup ROOT KEY...",
		Short: "Print rows of a stored sparse table",
		Long: `Print whole rows of a sparse table in a checkpoint, merged over ranks and deltas,
with no server running. A KEY is decimal, or hexadecimal after 0x. A key that the
table lacks is shown as absent, and is not an error.

To find a key it reads the segment that would hold it, a 64th of one server's rows.`,
		Example: `  ckpt lookup runs/ctr 1042 0x9e3779b97f4a7c15 --part users`,
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			keys, err := parseKeys(args[1:])
			if err != nil {
				return err
			}
			return a.readChoice(cmd.Context(), args[0], only(selector), func(c *checkpoint.Checkpoint, _ []*checkpoint.Checkpoint) error {
				columns, rows, err := convert.Lookup(cmd.Context(), c, part, keys)
				if err != nil {
					return err
				}
				for _, name := range c.Parts() {
					if part == "" || part == name {
						a.printNotes(convert.NoteMissingBase(name, c.Source(name)))
					}
				}
				return a.reportRows(c.Info.Number, columns, keys, rows)
			})
		},
	}
	addNumberFlag(cmd.Flags(), &selector, "read checkpoint `N` instead of the newest")
	cmd.Flags().StringVar(&part, "part", "", "the table's `PART`, if there are several")
	return cmd
}

func parseKeys(texts []string) ([]uint64, error) {
	keys := make([]uint64, len(texts))
	for i, text := range texts {
		digits, base := strings.ToLower(strings.TrimSpace(text)), 10
		if hex, ok := strings.CutPrefix(digits, "0x"); ok {
			digits, base = hex, 16
		}
		var err error
		keys[i], err = strconv.ParseUint(digits, base, 64)
		if err != nil {
			return nil, usagef("%q is not a key, which is an unsigned 64-bit integer", text)
		}
	}
	return keys, nil
}

// A rowValue is a string in JSON if it is not finite, as a metric is.
type rowValue float32

func (v rowValue) MarshalJSON() ([]byte, error) {
	if math.IsNaN(float64(v)) || math.IsInf(float64(v), 0) {
		return json.Marshal(fmt.Sprint(v))
	}
	return json.Marshal(float32(v))
}

func (a *app) reportRows(number int64, columns []string, keys []uint64, rows [][]float32) error {
	type rowRecord struct {
		Key    uint64     `json:"key,string"` // many JSON readers round large numbers
		Values []rowValue `json:"values"`
	}
	result := struct {
		Number  int64       `json:"number"`
		Columns []string    `json:"columns"`
		Rows    []rowRecord `json:"rows"`
	}{number, columns, make([]rowRecord, len(keys))}
	for i, key := range keys {
		result.Rows[i].Key = key
		for _, value := range rows[i] {
			result.Rows[i].Values = append(result.Rows[i].Values, rowValue(value))
		}
	}
	return a.report(result, func(t *table) {
		t.row(cellsOf("key", columns)...)
		for i, key := range keys {
			if rows[i] == nil {
				t.row(key, "absent")
			} else {
				t.row(cellsOf(key, rows[i])...)
			}
		}
	})
}

func cellsOf[T any](first any, rest []T) []any {
	cells := []any{first}
	for _, cell := range rest {
		cells = append(cells, cell)
	}
	return cells
}
