package health

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func reportOf(findings ...Finding) Report { return Join(Report{Scanned: true, Findings: findings}) }

func masks(count int) (findings []Finding) {
	for i := range count {
		findings = append(findings, Finding{Severity: Expected, Name: fmt.Sprintf("mask%02d", i), Infinities: 1, Values: 2})
	}
	return findings
}

func TestJoinAddsUpShardsAndKeepsTheWorst(t *testing.T) {
	shard := func(rank int, severity Severity) Finding {
		return Finding{Severity: severity, Part: "p", Name: "w\x1b", Rank: rank, NaNs: 1, Values: 4}
	}
	joined := Join(reportOf(masks(20)...), reportOf(shard(2, Diverged)), reportOf(shard(1, Minor)))
	require.Len(t, joined.Findings, maxFindings)
	require.Equal(t, 5, joined.Omitted)
	require.True(t, joined.Is(Diverged))
	require.Equal(t, `"w\x1b" of part p on rank 1 is NaN in 2 of 8 values`, joined.String())
	require.Empty(t, reportOf(masks(2)...).String())
	require.False(t, Join(joined, Report{}).Scanned)
}

func TestOnlyANewOrWorseFindingMakesAWayBack(t *testing.T) {
	minor := Finding{Severity: Minor, Name: "w", NaNs: 1, Values: 2}
	suspect := Finding{Severity: Suspect, Name: "w", NaNs: 2, Values: 2}
	require.True(t, reportOf().IsWayBackFrom(reportOf(masks(1)...)))
	require.True(t, reportOf(minor).IsWayBackFrom(reportOf(suspect)))
	require.True(t, reportOf(masks(20)...).IsWayBackFrom(reportOf(append(masks(20), minor)...)))
	require.False(t, reportOf(suspect).IsWayBackFrom(reportOf(minor)))
	require.False(t, reportOf(append(masks(20), minor)...).IsWayBackFrom(reportOf(masks(20)...)), "a mask that was omitted is not new")
}
