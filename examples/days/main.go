// Days takes a small recommender through three days of its life, while a replica answers
// from its checkpoints. The model gains a table on day 2, and day 3 is trained on bad data,
// rolled back and trained again.
//
// It checks as it goes that the replica has the trainer's rows at each version, and that no
// reply mixes two versions.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/examples/internal/criteo"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/migrate"
)

var firstDay = time.Date(2026, time.December, 30, 0, 0, 0, 0, time.UTC)

// A row that has been shown once and not clicked is deleted at the end of its day.
var table = ps.SparseConfig{Dim: 1, Mode: ps.Sync, DecayRate: 0.98, DeleteThreshold: 0.1}

func main() {
	root := flag.String("root", "runs/days", "path or URL of a new root")
	data := flag.String("data", "", "a file of Criteo rows (default: generated data)")
	flag.Parse()
	if err := run(context.Background(), *root, *data); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, rootURL, data string) (err error) {
	examples := criteo.Generate(8000)
	if data != "" {
		examples, err = criteo.Read(data)
	}
	if err == nil && len(examples) < 1000 {
		err = fmt.Errorf("%s has %d rows, and three days and a test set need 1,000", data, len(examples))
	}
	if err != nil {
		return err
	}
	root, closeRoot, err := fsurl.Open(ctx, rootURL)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, closeRoot()) }()
	if infos, err := (checkpoint.Store{FS: root}).List(ctx); err != nil || len(infos) > 0 {
		return errors.Join(err, fmt.Errorf("%s is not a new root", root))
	}
	quarters := slices.Collect(slices.Chunk(examples, len(examples)/4))
	return live(ctx, root, quarters[:3], quarters[3])
}

func live(ctx context.Context, root fs.FS, days [][]criteo.Example, test []criteo.Example) (err error) {
	front := &frontEnd{root: root, test: test}
	defer func() { err = errors.Join(err, front.stop()) }()
	tables := map[string]ps.SparseConfig{"categories": table}
	if _, err := trainDay(ctx, root, tables, 0, days[0], front); err != nil {
		return err
	}

	tables["pairs"] = table
	migration, err := migrate.Run(ctx, root, migrate.Options{Sparse: tables})
	if err != nil {
		return err
	}
	for _, step := range migration.Steps {
		fmt.Printf("migrate: %s %s: %s\n", step.Action, step.Part, step.Detail)
	}
	front.sameAs(migration.Written.Number, migration.Source.Number)
	good, err := trainDay(ctx, root, tables, 1, days[1], front)
	if err != nil {
		return err
	}

	bad, err := trainDay(ctx, root, tables, 2, withWrongLabels(days[2]), front)
	if err != nil {
		return err
	}
	if bad.auc >= good.auc {
		return errors.New("the bad day did no harm, so there is nothing to roll back")
	}
	if _, err := (checkpoint.Store{FS: root}).Rollback(ctx, good.checkpoint, checkpoint.RollbackOptions{}); err != nil {
		return err
	}
	auc, err := front.score(ctx, good.checkpoint)
	if err != nil {
		return err
	}
	fmt.Printf("rolled back to checkpoint %d: AUC %.4f\n", good.checkpoint, auc)
	_, err = trainDay(ctx, root, tables, 2, days[2], front)
	return err
}

func withWrongLabels(examples []criteo.Example) []criteo.Example {
	wrong := slices.Clone(examples)
	for i := range wrong {
		wrong[i].Click = 1 - wrong[i].Click
	}
	return wrong
}
